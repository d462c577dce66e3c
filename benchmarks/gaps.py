"""Each recipe's gap to bf16 on Shakespeare, over paired seeds, with its 95% interval.

The seeds are fixed here. It takes hours on two cores, and goes on from its --runs folder when it
is started again. It works seed by seed, and prints the table of all pairs that it has so far.
"""

import argparse
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from scipy.special import stdtrit

from benchmarks.runs import train

FIRST_SEED = 1000  # No setting is tuned on these.
SEEDS = {"fp8": 10, "scalify": 10, "fp8_current": 5, "fp8_block": 5, "mxfp8": 5, "nvfp4": 5}


def interval(gaps: Sequence[float]) -> tuple[float, float]:
    """Student's 95% interval for the mean."""
    reach = stdtrit(len(gaps) - 1, 0.975) * statistics.stdev(gaps) / math.sqrt(len(gaps))
    return statistics.fmean(gaps) - reach, statistics.fmean(gaps) + reach


def table(losses: dict[str, list[float]]) -> Iterator[str]:
    """`losses` has each recipe's by seed, and those of "bf16" for at least as many."""
    yield "| Recipe | Validation loss, by seed | Mean gap | 95% interval |"
    yield "| --- | --- | --- | --- |"
    for recipe, own in losses.items():
        gaps = [loss / wide - 1 for loss, wide in zip(own, losses["bf16"], strict=False)]
        mean = f"{statistics.fmean(gaps):+.2%}" if recipe != "bf16" else ""
        ends = " to ".join(f"{x:+.2%}" for x in interval(gaps)) if mean and gaps[1:] else ""
        yield f"| `{recipe}` | {', '.join(f'{x:.4f}' for x in own)} | {mean} | {ends} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--recipes", nargs="+", choices=SEEDS, default=list(SEEDS))
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--runs", type=Path, default=Path("runs/gaps"))
    args = parser.parse_intermixed_args()
    if not (folder := os.environ.get("FP8TRAIN_REFERENCE_DATA")):
        parser.error("set FP8TRAIN_REFERENCE_DATA to the folder of tinyshakespeare.txt")
    common = ["experiment=shakespeare", f"data.path={Path(folder, 'tinyshakespeare.txt')}"]

    losses: dict[str, list[float]] = {}
    for index in range(max(SEEDS[recipe] for recipe in args.recipes)):
        seed = args.first_seed + index
        for recipe in ("bf16", *(x for x in args.recipes if index < SEEDS[x])):
            run = args.runs / "_".join([*args.overrides, recipe, str(seed)])
            summary = train(run, *common, *args.overrides, f"precision={recipe}", f"seed={seed}")
            losses.setdefault(recipe, []).append(summary["val_loss"])
        print("", *table(losses), sep="\n", flush=True)


if __name__ == "__main__":
    main()
