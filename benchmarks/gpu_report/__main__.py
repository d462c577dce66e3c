"""Runs the report's parts in turn."""

import argparse
import contextlib
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import benchmarks.gpu_report
from benchmarks.gpu_report.setting import FULL, SMALL, WRONG, Setting
from fp8train.cli.reporting import show_notices
from fp8train.config.memory import reserve_memory

PARTS = {
    "train": "training:in_fp8",
    "bf16": "training:beside_bf16",
    "step": "steps:whole",
    "pytorch": "steps:pytorch",
    "schedule": "steps:schedule",
    "gemms": "gemms:timings",
    "attention": "layers:attention",
    "lora": "steps:lora",
    "checks": "checks:dense",
    "more_checks": "checks:others",
    "experts": "steps:experts",
    "plain": "steps:plain",
    "layers": "layers:dense_and_norm",
}


def run_part(name: str, setting: Setting) -> bool:
    """Print a part's rows, and return whether all are right."""
    show_notices()
    reserve_memory()
    right = True
    for title, result in pkgutil.resolve_name(f"{__package__}.{PARTS[name]}")(setting):
        right &= WRONG not in result
        print(f"| {title} | {result} |", flush=True)
    return right


def supervise(name: str, folder: str, seconds: float) -> bool:
    """Run a part in a process of its own, which frees the card's memory when it ends."""
    start = time.perf_counter()
    command = [sys.executable, "-m", str(__package__), *sys.argv[1:], "--part", name, folder]
    with subprocess.Popen(command, process_group=0) as process:
        try:
            outcome = "failed after" if process.wait(seconds) else "took"
        except subprocess.TimeoutExpired:
            outcome = "was stopped, by --seconds, after"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    print(f"| the part `{name}` | {outcome} {time.perf_counter() - start:.0f} s |", flush=True)
    return outcome == "took"


def main() -> None:
    parser = argparse.ArgumentParser(description=benchmarks.gpu_report.__doc__)
    parser.add_argument("--small", action="store_true", help="at a size that a CPU can bear")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts")
    parser.add_argument("--seconds", type=float, default=295, help="the limit for each part")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        name, folder = args.part
        sys.exit(not run_part(name, Setting(SMALL if args.small else FULL, Path(folder))))
    print("| What | Result |\n| --- | --- |", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpu-report-", dir=".") as folder:  # for 30 GB of saves
        right = [supervise(name, folder, args.seconds) for name in PARTS if name in args.only]
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
