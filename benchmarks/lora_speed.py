"""Times a LoRA step over an FP8 base, over a bfloat16 one, and in PEFT, on one GPU in one run.

It takes overrides, which follow those for Llama 3 8B. It needs the `reference` extra.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator

from fp8train.cli.reporting import show_notices
from fp8train.config.memory import reserve_memory
from fp8train.runs.settings import load_config
from fp8train.tools.bench.report import bench

USUAL = ["model=llama_8b", "lora.rank=16", "batch_size=2", "seq_len=2048"]


def rows(more: list[str], rounds: int) -> Iterator[tuple[str, str]]:
    """Rows for a table. PEFT runs in a process of its own, before JAX takes the card's memory."""
    overrides = list({x.partition("=")[0]: x for x in (*USUAL, *more)}.values())
    command = [sys.executable, "-m", "benchmarks.peft_step", f"--rounds={rounds}", *overrides]
    peer = json.loads(subprocess.check_output(command).splitlines()[-1])
    configs = {name: load_config([*overrides, f"precision={name}"]) for name in ("bf16", "fp8")}
    tokens = configs["fp8"].batch_size * configs["fp8"].seq_len
    for way, seconds in peer["results"].items():
        timed = seconds if isinstance(seconds, str) else f"{tokens / seconds:,.0f} tokens/s"
        yield f"LoRA in PEFT {peer['peft']} on {peer['device']}, {way}", timed
    report = bench(configs, rounds)
    if peer["device"] != report["device"]:
        sys.exit(f"PEFT ran on {peer['device']}, and JAX on {report['device']}.")
    fastest = min(x for x in peer["results"].values() if not isinstance(x, str))
    for result in report["results"]:
        ratio = f"{fastest / result['median_seconds']:.2f} x PEFT's fastest"
        speed = "emulated" if result["emulated"] else ratio
        figures = f"{result['tokens_per_second']:,.0f} tokens/s, {speed}"
        yield (
            f"LoRA, ours in {result['recipe']}",
            f"{figures}, {result['peak_bytes'] / 2**30:.1f} GiB",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_intermixed_args()
    show_notices()
    reserve_memory()
    print(f"| {' '.join([*USUAL, *args.overrides])} | Measured |\n| --- | --- |")
    for title, result in rows(args.overrides, args.rounds):
        print(f"| {title} | {result} |", flush=True)


if __name__ == "__main__":
    main()
