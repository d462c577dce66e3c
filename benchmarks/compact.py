"""The gap in validation loss between `optimizer.compact=true` and the full state.

`shakespeare` pairs the two over ten seeds, with any --variants. `finetune` tunes SmolLM2-135M at
a rate whose steps are far below a bfloat16's spacing, and runs every variant: each changes an
ingredient. Both are in `bf16`, and go on from their --runs folder. Each run gets one core, which
needs Linux.
"""

import argparse
from pathlib import Path

from benchmarks.compact_ingredients import VARIABLE, VARIANTS
from benchmarks.gaps import FIRST_SEED, LEAN, a_thread_on_each_core, table
from benchmarks.runs import AS_CONFIGURED, KEEP_MEMORY, experiment, reference_data, train

COMMON = ("precision=bf16", AS_CONFIGURED)
STATES = {"full": "optimizer.compact=false", "compact": "optimizer.compact=true"}


def shakespeare(runs: Path, seeds: int, variants: list[str], overrides: list[str]) -> None:
    """Pretrain in both forms and in these variants, seed by seed."""
    common = [*experiment("shakespeare"), *COMMON, *LEAN, *overrides]
    arms = [*STATES, *variants]

    def last_loss(name: str, seed: int) -> float:
        folder = runs / "_".join(["shakespeare", *overrides, name, str(seed)])
        return _last_loss(name, folder, *common, f"seed={seed}")

    with a_thread_on_each_core() as pool:
        jobs = [[pool.submit(last_loss, x, FIRST_SEED + n) for x in arms] for n in range(seeds)]
        losses = {name: [own[at].result() for own in jobs] for at, name in enumerate(arms)}
    print(*table(losses, "full"), sep="\n")


def finetune(runs: Path, overrides: list[str]) -> None:
    """Tune in both forms and in each variant. A seed would change only the order of the data."""
    common = ["experiment=finetune", f"data.path={reference_data('shakespeare')}", *COMMON, *LEAN]
    common += ["batch_size=4", "seq_len=64", "eval.max_tokens=4096", "checkpoint.best=false"]
    tuning = ["steps=50", "optimizer.lr=1e-5", *overrides]
    arms = dict.fromkeys([*STATES, *VARIANTS], tuning)
    arms["before"] = ["steps=1", "optimizer.lr=1e-30"]

    def last_loss(name: str) -> float:
        folder = runs / "_".join(["finetune", *overrides, name])
        return _last_loss(name, folder, *common, *arms[name])

    with a_thread_on_each_core() as pool:
        losses = dict(zip(arms, pool.map(last_loss, arms), strict=True))
    print("| State | Validation loss | Gap to `full` |\n| --- | --- | --- |")
    for name, loss in losses.items():
        print(f"| {name} | {loss:.4f} | {loss / losses['full'] - 1:+.3%} |")


def _last_loss(name: str, folder: Path, *overrides: str) -> float:
    """Train with the state or the variant of this name, and return the last validation loss."""
    own = [STATES.get(name, STATES["full"])]
    if name in VARIANTS:
        own = [STATES["compact"], "plugins=[benchmarks.compact_ingredients]"]
    return train(folder, *overrides, *own, variables=KEEP_MEMORY | {VARIABLE: name})["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["shakespeare", "finetune"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[])
    parser.add_argument("--runs", type=Path, default=Path("runs/compact"))
    args = parser.parse_intermixed_args()
    if args.part == "shakespeare":
        shakespeare(args.runs, args.seeds, args.variants, args.overrides)
    else:
        finetune(args.runs, args.overrides)


if __name__ == "__main__":
    main()
