"""Greedy decoding on a CPU, beside `transformers`. It needs the `reference` extra.

Both read the same prompts and make the same number of tokens, in interleaved rounds. The time
includes the prompts', and not the compile's. On a busy machine threads spin while they wait for
each other, and the ratio is noise: there, run it under `taskset -c 0`, with --cpu-time.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import jax
import torch
import transformers

from benchmarks import reference
from benchmarks.dialogue import SMOL, speeches
from fp8train.decoding.scheduler import Request, decode
from fp8train.inference.runner import Runner
from fp8train.inference.source import open_source

PROMPT_TOKENS = 16
OURS = "fp8train, bf16"


def ours(runner: Runner, prompts: list[list[int]], count: int) -> Callable[[], int]:
    engine, weights = runner.engine(len(prompts), PROMPT_TOKENS + count, None)

    def run() -> int:
        requests = [Request(prompt, count) for prompt in prompts]
        for _ in decode(engine, weights, requests):
            pass
        return sum(len(request.tokens) for request in requests)

    return run


def theirs(name: str, dtype: str, prompts: list[list[int]], count: int) -> Callable[[], int]:
    model, ids = reference.model(name, dtype), torch.tensor(prompts)
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}

    @torch.inference_mode()
    def run() -> int:
        found = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return found.numel() - ids.numel()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--prompts", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    runner = Runner(open_source(args.model), "bf16")
    encoded = runner.source.text.tokenizer.batch(speeches()[:100])
    texts = [ids[:PROMPT_TOKENS].tolist() for ids in encoded if len(ids) >= PROMPT_TOKENS]
    print(f"{args.model}, {args.tokens} tokens after {PROMPT_TOKENS}, measured on a CPU:", end=" ")
    print(f"jax {jax.__version__}, torch {torch.__version__} on {torch.get_num_threads()} threads,")
    print(f"transformers {transformers.__version__}. Medians of {args.rounds} rounds.\n")

    for count in args.prompts:
        rivals = {OURS: ours(runner, texts[:count], args.tokens)}
        for dtype in ("bfloat16", "float32"):
            rivals[f"transformers, {dtype}"] = theirs(args.model, dtype, texts[:count], args.tokens)
        speeds: dict[str, list[float]] = {name: [] for name in rivals}
        for _ in range(1 + args.rounds):  # The first compiles.
            for name, run in rivals.items():
                began = clock()
                speeds[name].append(run() / (clock() - began))
        for name, each in speeds.items():
            ratios = [a / b for a, b in zip(speeds[OURS][1:], each[1:], strict=True)]
            spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            line = f"{count} at once  {name:<24}{statistics.median(each[1:]):7.1f} tokens/s"
            print(line if name == OURS else f"{line}  ours is {spread}", flush=True)


if __name__ == "__main__":
    main()
