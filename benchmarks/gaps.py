"""Each recipe's gap to bf16 on Shakespeare, over paired seeds, with its 95% interval.

A second table takes each ingredient out of NVFP4. The seeds are fixed here. It takes hours on two
cores, and goes on from its --runs folder when it is started again. It works seed by seed, and
prints the tables of all pairs that it has so far. Each run gets one core, which needs Linux.
"""

import argparse
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scipy.special import stdtrit

from benchmarks.runs import AS_CONFIGURED, KEEP_MEMORY, experiment, train

FIRST_SEED = 1000  # No setting is tuned on these.
SEEDS = {"fp8": 10, "scalify": 10, "fp8_current": 5, "fp8_block": 5, "mxfp8": 5, "nvfp4": 5}
SEEDS |= {"nvfp4_forward": 5}
ABLATIONS = {
    f"nvfp4 precision.{setting}": 5
    for setting in ("stochastic=false", "hadamard=false", "square_weights=false", "wide_share=0")
}
LEAN = ["eval.every=1500", "diagnostics.every=0"]  # Only the last loss counts.


def interval(gaps: Sequence[float]) -> tuple[float, float]:
    """Student's 95% interval for the mean."""
    reach = stdtrit(len(gaps) - 1, 0.975) * statistics.stdev(gaps) / math.sqrt(len(gaps))
    return statistics.fmean(gaps) - reach, statistics.fmean(gaps) + reach


def table(losses: dict[str, list[float]], baseline: str = "bf16") -> Iterator[str]:
    """`losses` has each recipe's by seed, and the baseline's for at least as many."""
    yield f"| Recipe | Validation loss, by seed | Mean gap to `{baseline}` | 95% interval |"
    yield "| --- | --- | --- | --- |"
    for recipe, own in losses.items():
        gaps = [loss / other - 1 for loss, other in zip(own, losses[baseline], strict=False)]
        mean = f"{statistics.fmean(gaps):+.2%}" if recipe != baseline else ""
        ends = " to ".join(f"{x:+.2%}" for x in interval(gaps)) if mean and gaps[1:] else ""
        yield f"| `{recipe}` | {', '.join(f'{x:.4f}' for x in own)} | {mean} | {ends} |"


def tables(losses: dict[str, list[float]]) -> Iterator[str]:
    """The recipes against bf16, and then any ablations against NVFP4."""
    yield from table({name: own for name, own in losses.items() if name not in ABLATIONS})
    if ablated := {name: own for name, own in losses.items() if name in ABLATIONS}:
        yield from ("", *table({"nvfp4": losses["nvfp4"]} | ablated, "nvfp4"))


def pairs(recipes: Sequence[str]) -> list[tuple[str, int]]:
    """Each run's recipe and the index of its seed. A baseline comes before its pairs."""
    wanted = {name: SEEDS[name] for name in recipes} | (ABLATIONS if "nvfp4" in recipes else {})
    wanted = {"bf16": max(wanted.values())} | wanted
    return [(name, i) for i in range(wanted["bf16"]) for name in wanted if i < wanted[name]]


def a_thread_on_each_core() -> ThreadPoolExecutor:
    """What a thread starts stays on its core. XLA's rounding depends on how many cores it has."""
    cores = list(os.sched_getaffinity(0))
    return ThreadPoolExecutor(
        len(cores), initializer=lambda: os.sched_setaffinity(0, [cores.pop()])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--recipes", nargs="+", choices=SEEDS, default=list(SEEDS))
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--runs", type=Path, default=Path("runs/gaps"))
    args = parser.parse_intermixed_args()
    common = [*experiment("shakespeare"), *LEAN, *args.overrides]

    def last_loss(run: tuple[str, int]) -> float:
        words, seed = run[0].split(), args.first_seed + run[1]
        folder = args.runs / "_".join([*args.overrides, *words, str(seed)])
        own = [f"precision={words[0]}", *words[1:], f"seed={seed}"]
        return train(folder, AS_CONFIGURED, *common, *own, variables=KEEP_MEMORY)["val_loss"]

    runs, losses = pairs(args.recipes), dict[str, list[float]]()
    ends_of_seeds = {index: name for name, index in runs}
    with a_thread_on_each_core() as pool:
        for (name, index), loss in zip(runs, pool.map(last_loss, runs), strict=True):
            losses.setdefault(name, []).append(loss)
            if name == ends_of_seeds[index]:
                print("", *tables(losses), sep="\n", flush=True)


if __name__ == "__main__":
    main()
