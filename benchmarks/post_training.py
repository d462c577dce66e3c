"""Checks that each post-training objective learns, and that it does so in FP8 as in bf16.

An interrupted benchmark goes on from its --runs folder. The seeds are fixed here.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gaps import a_thread_on_each_core
from benchmarks.runs import AS_CONFIGURED, KEEP_MEMORY, experiment, train
from fp8train.files import read_steps

SEEDS = (1000, 1001, 1002)
RECIPES = ("fp8", "bf16")
SHORT = ("steps=500", "eval.every=500", "diagnostics.every=0")
STUDENT = ("model.layers=2", "model.width=64")


def grpo(runs: Path, overrides: list[str]) -> None:
    """The example task: the held-out reward before and after, and each run's minutes."""
    for seed, recipe in ((seed, recipe) for seed in SEEDS for recipe in RECIPES):
        run = runs / f"grpo_{recipe}_{seed}"
        if not (log := run.with_suffix(".log")).exists():
            own = ["experiment=grpo", AS_CONFIGURED, f"precision={recipe}", f"seed={seed}"]
            command = [sys.executable, "-m", "fp8train", "train", *own, *overrides]
            start = time.monotonic()
            printed = subprocess.check_output([*command, f"run_dir={run}"], text=True)
            log.write_text(f"{printed}minutes {(time.monotonic() - start) / 60:.1f}\n")
        before, minutes = re.findall(
            r"(?:before training: val_reward|minutes) (\S+)", log.read_text()
        )
        after = json.loads((run / "summary.json").read_text())["val_reward"]
        mismatch = max(row["sampler_kl"] for row in read_steps(run / "metrics.jsonl"))
        print(
            f"seed {seed} {recipe:<4} held-out reward {float(before):.3f} to {after:.3f}, "
            f"sampler_kl at most {mismatch:.2g}, {minutes} minutes",
            flush=True,
        )


def dpo(runs: Path, overrides: list[str]) -> None:
    """The example task's pairs: the first loss, and the held-out accuracy."""
    for recipe in RECIPES:
        own = ["experiment=dpo", AS_CONFIGURED, "log.every=1", f"precision={recipe}", *overrides]
        found = train(run := runs / f"dpo_{recipe}", *own, f"seed={SEEDS[0]}")
        first = next(read_steps(run / "metrics.jsonl"))["loss"]
        print(
            f"{recipe:<4} first loss {first:.6f}, held-out accuracy "
            f"{found['val_reward_accuracy']:.1%}, loss {found['val_loss']:.4f}",
            flush=True,
        )


def distill(runs: Path, overrides: list[str]) -> None:
    """A small student on Shakespeare, alone and with `experiment=shakespeare` as its teacher."""
    common, teacher = [*experiment("shakespeare"), AS_CONFIGURED, *SHORT], runs / "teacher"
    loss = train(teacher, *common, "precision=bf16", variables=KEEP_MEMORY)["val_loss"]
    print(f"the teacher's validation loss is {loss:.4f}", flush=True)

    def last_loss(seed: int, taught: bool) -> float:
        own = [*common, *STUDENT, *overrides, f"seed={seed}"]
        own += ["objective=distill", f"objective.teacher={teacher}"] * taught
        return train(runs / f"student_{taught}_{seed}", *own, variables=KEEP_MEMORY)["val_loss"]

    with a_thread_on_each_core() as pool:
        jobs = [
            [pool.submit(last_loss, seed, taught) for taught in (False, True)] for seed in SEEDS
        ]
        for seed, (alone, taught) in zip(SEEDS, jobs, strict=True):
            print(
                f"seed {seed} alone {alone.result():.4f}, taught {taught.result():.4f}", flush=True
            )


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), (grpo, dpo, distill)
    parser.add_argument("objective", choices=[part.__name__ for part in parts])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--runs", type=Path, default=Path("runs/post_training"))
    args = parser.parse_intermixed_args()
    {part.__name__: part for part in parts}[args.objective](args.runs, args.overrides)


if __name__ == "__main__":
    main()
