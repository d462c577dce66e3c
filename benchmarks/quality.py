"""The final validation loss of an experiment in several recipes, paired by seed.

The first recipe is the baseline. An interrupted benchmark resumes from its --runs folder.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.runs import AS_CONFIGURED, DATA, KEEP_MEMORY, experiment, train
from fp8train.runs.journal import Journal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=DATA)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--recipes", default="bf16,fp8")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=Path, default=Path("runs/quality"))
    args = parser.parse_intermixed_args()
    common = [*experiment(args.experiment), *args.overrides]

    baseline = None
    for recipe in args.recipes.split(","):
        name = "_".join([args.experiment, *args.overrides, recipe])
        runs = [args.runs / f"{name}_{seed}" for seed in range(args.seeds)]
        summaries = [
            train(
                run,
                AS_CONFIGURED,
                *common,
                f"precision={recipe}",
                f"seed={seed}",
                variables=KEEP_MEMORY,
            )
            for seed, run in enumerate(runs)
        ]
        actions = sum(len(Journal(run).entries) for run in runs)
        losses = [summary["val_loss"] for summary in summaries]
        mean = statistics.mean(losses)
        if baseline is None:
            baseline, first = mean, summaries[0]
            print(f"{first['parameters']:,} parameters, {first['tokens']:,} tokens,", end=" ")
            print(f"measured on {first['devices']['kind']}, jax {first['versions']['jax']}")
        each = " ".join(f"{loss:.4f}" for loss in losses)
        print(f"{recipe:<8} loss {each}  mean {mean:.4f}  {mean / baseline - 1:+.2%}", end="  ")
        print(f"FP8 {summaries[0]['devices']['fp8']}, {actions} actions of the guard", flush=True)
        if summaries[0]["val_accuracy"] is not None:
            hits = [summary["val_accuracy"] for summary in summaries]
            each = " ".join(f"{share:.2%}" for share in hits)
            print(f"{'':<8} accuracy {each}  mean {statistics.mean(hits):.2%}", flush=True)


if __name__ == "__main__":
    main()
