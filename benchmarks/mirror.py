"""Two trials of `checkpoint.mirror`, against rclone's S3 server. Each exits 1 if it fails.

python -m benchmarks.mirror kills    20 SIGKILLs that each lose the folder, against an unbroken run
python -m benchmarks.mirror steps    a step's time with a store that is slow or down, beside none
"""

import argparse
import collections
import os
import random
import re
import shutil
import signal
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.processes import Process, logged_steps, start
from benchmarks.runs import KEEP_MEMORY
from benchmarks.s3_server import BUCKET, Relay, serving
from benchmarks.soak import SMALLEST, finish
from fp8train.files import read_steps
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.checkpoint.store import list_checkpoints
from fp8train.runs.mirror.index import read_index
from fp8train.stores.store import Store

DROPPED = 0.02  # the chance that a connection drops, at each piece of a request or an answer
MOST_SLOWDOWN = 0.03
# Each moment is told by the request that is under way.
MOMENTS = {
    "restoring": rb"GET \S*/files/step-",
    "uploading": rb"PUT \S*/files/step-",
    "committing": rb"PUT \S*/index/",
    "pruning": rb"DELETE \S*/files/step-",
}


def kills(folder: Path, relay: Relay, count: int, seed: int) -> bool:
    steps, url, run = 200 + 15 * count, f"s3://{BUCKET}/kills", folder / "broken"
    often = [f"steps={steps}", "log.every=1", "checkpoint.every=10", "checkpoint.keep=2"]
    often += ["eval.every=70", "eval.max_tokens=256"]

    def train(*overrides: str) -> Process:
        return start(["train", *SMALLEST, *often, *overrides], folder)[0]

    finish(train(f"run_dir={folder / 'unbroken'}"))
    chance, seen, mirrored = random.Random(seed), collections.Counter[str](), []
    for number in range(count):
        moment = chance.choice([*MOMENTS, "uploading", "uploading"] if number else ["pruning"])
        before = {"restoring": 15, "uploading": 60, "committing": 4, "pruning": 15}[moment]
        reached = watch(relay, MOMENTS[moment], chance.randrange(before), chance, seen)
        process = train(f"run_dir={run}", f"checkpoint.mirror={url}")
        process.wait_until(reached.is_set, every=0.001)
        process.signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL, process.output
        relay.mend()
        shutil.rmtree(run)
        seen[moment] += 1
        mirrored.append(read_index(Store(url)).newest)
        print(f"kill {number + 1}, while {moment}: the mirror has step {mirrored[-1]}", flush=True)
    finish(last := train(f"run_dir={run}", f"checkpoint.mirror={url}"))

    def outcome(run: Path) -> tuple[list[Any], dict[str, Any]]:
        rows = read_steps(run / "metrics.jsonl")
        losses = [(row["step"], row["loss"], row.get("val_loss")) for row in rows]
        return losses, read_manifest(run / f"checkpoints/{steps}").arrays

    same, index = outcome(run) == outcome(folder / "unbroken"), read_index(Store(url))
    resumed = f"resumed at step {mirrored[-1]}\n" in last.output and mirrored == sorted(mirrored)
    pruned = index.checkpoints.keys() == list_checkpoints(folder / "unbroken").keys()
    strays = sorted(Store(url).list().keys() - {index.name, *(x.name for x in index.blobs())})
    print(f"{dict(seen)}\n{steps} losses and the last checkpoint are bit-equal: {same}.")
    print(f"The mirror never went back, and the last start resumed from it: {resumed}.")
    print(f"It keeps the unbroken run's checkpoints: {pruned}. Stray objects: {strays}.")
    return same and resumed and pruned and not strays


def watch(
    relay: Relay, request: bytes, skipped: int, chance: random.Random, seen: dict[str, int]
) -> threading.Event:
    """Drop connections at random, and set the event at a request, once `skipped` have passed."""
    reached, left, own = threading.Event(), [skipped], random.Random(chance.random())

    def lossy(piece: bytes) -> bytes | None:
        if re.match(request, piece):
            left[0] -= 1
            if left[0] < 0:
                reached.set()
        if own.random() < DROPPED:
            seen["dropped connections"] += 1
            return None
        return piece

    relay.up = relay.down = lossy
    return reached


def step_times(folder: Path, relay: Relay, rounds: int, overrides: list[str]) -> bool:
    """The arms take turns. A second one with no mirror shows the noise."""
    first, last = 20, 100
    often = [f"steps={last + 20}", "log.every=1", "checkpoint.every=20", "eval.every=1000"]
    arms = ["none", "slow", "none again", "down"]

    def timed(arm: str, name: str) -> tuple[float, float]:
        run, mirror = folder / name, [f"checkpoint.mirror=s3://{BUCKET}/{name}"]
        relay.mend()
        own = [*often, *overrides, f"run_dir={run}", *mirror * (arm in ("slow", "down"))]
        (process,) = start(["train", *own], folder)
        process.wait_until(lambda: logged_steps(run))
        if arm == "down":
            relay.cut()
        relay.delay = 0.1 * (arm == "slow")
        process.wait_until(lambda: logged_steps(run) >= first)
        began = time.perf_counter()
        process.wait_until(lambda: logged_steps(run) >= last)
        wall = (time.perf_counter() - began) / (last - first)
        process.signal(signal.SIGKILL)
        process.wait()
        assert ("is falling behind" in process.output) == (arm == "down"), process.output
        rows = [x for x in read_steps(run / "metrics.jsonl") if first < x["step"] <= last]
        return statistics.fmean(row["step_seconds"] for row in rows), wall

    timed("none", "compiles")
    found = collections.defaultdict(list)
    for number in range(rounds):
        for arm in arms[number % 4 :] + arms[: number % 4]:
            found[arm].append(timed(arm, f"{number}-{arms.index(arm)}"))

    print(f"With no mirror, a step takes {statistics.median(x[0] for x in found['none']):.3f} s.")
    print(f"Over that, in each of {rounds} rounds: median (least to most)")
    worst = 0.0
    for arm in arms[1:]:
        cells = []
        for column, what in enumerate(("mean step", "wall clock, with saves")):
            pairs = zip(found[arm], found["none"], strict=True)
            ratios = [ours[column] / theirs[column] for ours, theirs in pairs]
            middle = statistics.median(ratios)
            cells.append(f"{what} {middle:.3f} ({min(ratios):.3f} to {max(ratios):.3f})")
            worst = max(worst, middle * (arm != "none again"))
        print(f"  {arm:<12}" + "   ".join(cells))
    return worst < 1 + MOST_SLOWDOWN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["kills", "steps"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for the timed runs")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()
    os.environ.update(KEEP_MEMORY, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    with tempfile.TemporaryDirectory() as name, serving(folder := Path(name)) as server:
        os.environ.update(server.variables)
        if args.trial == "kills":
            passed = kills(folder, server.relay, args.kills, args.seed)
        else:
            passed = step_times(folder, server.relay, args.rounds, args.overrides)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
