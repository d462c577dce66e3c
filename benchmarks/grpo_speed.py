"""A GRPO step's samples a second, beside TRL's on the same model and machine. It needs `trl`.

Both train LoRA of rank 16 in bf16, on the same prompts, with recomputation off. TRL also runs in
float32, which is faster on a CPU that has no bfloat16 units. The first step of each is left out.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.dialogue import SMOL
from benchmarks.prompts import REWARD, length, write_prompts
from benchmarks.runs import train
from fp8train.files import read_steps

GROUP = 8


def ours(args: argparse.Namespace, prompts: Path, folder: Path) -> tuple[float, float]:
    """Return the median seconds of a step, and the mean tokens in an answer."""
    own = ["experiment=grpo", "precision=bf16", f"model.pretrained={args.model}", "log.every=1"]
    own += [f"data.path={prompts}", "data.val_fraction=0", f"batch_size={args.samples}"]
    own += [REWARD, f"steps={args.steps}"]
    train(folder / "ours", *own, f"objective.max_tokens={args.max_tokens}")
    rows = list(read_steps(folder / "ours" / "metrics.jsonl"))[1:]
    tokens = statistics.fmean(row["answer_tokens"] for row in rows)
    return statistics.median(row["step_seconds"] for row in rows), tokens


def theirs(
    args: argparse.Namespace, prompts: Path, folder: Path, dtype: str
) -> tuple[float, float]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    settings = trl.GRPOConfig(
        output_dir=str(folder / dtype),
        per_device_train_batch_size=args.samples,
        num_generations=GROUP,
        max_completion_length=args.max_tokens,
        max_steps=args.steps,
        model_init_kwargs={"dtype": dtype},
        bf16=dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        args.model,
        reward_funcs=length,
        args=settings,
        train_dataset=datasets.Dataset.from_list(json.loads(prompts.read_text())),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )
    ends, clock = list[float](), transformers.TrainerCallback()
    clock.on_step_end = lambda *_, **__: ends.append(time.perf_counter())
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock)
    trainer.train()
    lengths = [x["completions/mean_length"] for x in trainer.state.log_history[1 : args.steps]]
    return statistics.median(b - a for a, b in itertools.pairwise(ends)), statistics.fmean(lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="of TRL")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        prompts = write_prompts(Path(name))
        seconds, tokens = ours(args, prompts, Path(name))
        line = "{:<16} {:.3f} samples/s, of {:.1f} tokens"
        print(line.format("fp8train, bf16", args.samples / seconds, tokens), flush=True)
        for dtype in args.dtypes:
            other, tokens = theirs(args, prompts, Path(name), dtype)
            found = line.format(f"TRL, {dtype}", args.samples / other, tokens)
            print(f"{found}; ours is {other / seconds:.2f}x", flush=True)


if __name__ == "__main__":
    main()
