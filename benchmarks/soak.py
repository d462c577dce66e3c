"""Two long trials of the smallest FP8 model, on Linux. Each exits 1 if it fails.

python -m benchmarks.soak kills     100 SIGKILLs, against an unbroken run
python -m benchmarks.soak memory    the host's memory over 100,000 steps
"""

import argparse
import collections
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import Process, logged_steps, start
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.checkpoint.store import list_checkpoints

SMALLEST = ["model.layers=1", "model.width=16", "batch_size=2", "seq_len=8", "precision=fp8"]
MOST_GROWTH = 0.03


def kills(folder: Path, count: int, seed: int) -> bool:
    steps = 10 * count + 50
    often = [f"steps={steps}", "log.every=1", "checkpoint.every=10", "checkpoint.keep=2"]

    def train(name: str) -> Process:
        return start(["train", *SMALLEST, *often, f"run_dir={folder / name}"], folder)[0]

    finish(train("unbroken"))
    run, chance, seen = folder / "broken", random.Random(seed), collections.Counter[str]()
    for number in range(count):
        process, resumed = train("broken"), max(list_checkpoints(run), default=0)
        wait_for_a_moment(process, run, resumed, chance)
        process.signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL, process.output
        seen[interrupted(process, run, resumed)] += 1
        print(f"kill {number + 1}, at step {logged_steps(run)}: {dict(seen)}", flush=True)
    finish(train("broken"))

    def outcome(run: Path) -> tuple[list[Any], dict[str, Any]]:
        rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        losses = [(row["step"], row["loss"], row.get("val_loss")) for row in rows]
        return losses, read_manifest(run / f"checkpoints/{steps}").arrays

    same = outcome(run) == outcome(folder / "unbroken")
    damaged = len(list(run.glob("checkpoints/*damaged*")))
    print(f"{steps} losses and the last checkpoint are bit-equal: {same}. Damaged: {damaged}.")
    return same and not damaged


def wait_for_a_moment(process: Process, run: Path, resumed: int, chance: random.Random) -> None:
    """Pruning takes milliseconds, so one kill in three aims at it. The rest fall anywhere."""
    aim = chance.choice(["start", "steps", "steps", "steps", "pruning", "pruning"])
    if aim == "start":
        time.sleep(chance.uniform(0, 8))
        return
    process.wait_until(lambda: "\nstep " in process.output)
    if aim == "steps":
        until = resumed + chance.randrange(1, 25)
        process.wait_until(lambda: logged_steps(run) >= until, every=0.002)
        time.sleep(chance.uniform(0, 0.1))
    else:
        process.wait_until(lambda: max(list_checkpoints(run), default=0) > resumed, every=1e-4)


def interrupted(process: Process, run: Path, resumed: int) -> str:
    """What it was doing, to judge by what it left."""
    if "\nstep " not in process.output:
        return "starting"
    held = list_checkpoints(run)
    if (len(held) > 2 and max(held) > resumed) or any(run.glob("checkpoints/*.trash")):
        return "pruning"
    return "saving" if any(run.glob("checkpoints/*.tmp*")) else "stepping"


def memory(folder: Path, steps: int) -> bool:
    run = folder / "run"
    settings = [f"steps={steps}", f"log.every={steps // 1000}", "eval.max_tokens=256"]
    settings += [f"{key}.every={min(steps // 20, 1000)}" for key in ("eval", "checkpoint")]
    (process,) = start(["train", *SMALLEST, *settings, f"run_dir={run}"], folder)
    resident = collections.defaultdict(list)  # in MiB, by tenth of the run
    while process.wait(0.5) is None:
        if 0 < (thousandths := logged_steps(run)) < 1000:
            pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
            resident[thousandths // 100].append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
    finish(process)
    medians = {tenth: float(np.median(samples)) for tenth, samples in resident.items()}
    for tenth, size in medians.items():
        print(f"up to step {(tenth + 1) * steps // 10:>7,}: {size:.1f} MiB")
    growth = medians[9] / medians[1] - 1  # In the first tenth, it still compiles.
    print(f"From the second tenth to the last: {growth:+.2%}")
    return growth < MOST_GROWTH


def finish(process: Process) -> None:
    assert process.wait(None) == 0, process.output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["kills", "memory"])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        if args.trial == "kills":
            passed = kills(Path(folder), args.kills, args.seed)
        else:
            passed = memory(Path(folder), args.steps)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
