"""The gap in validation loss between `optimizer.compact=true` and the full state.

`shakespeare` pairs the two over ten seeds. `finetune` tunes SmolLM2-135M at a rate whose steps are
far below a bfloat16's spacing, and also changes one ingredient at a time. Both are in `bf16`, and
go on from their --runs folder. Each run gets one core, which needs Linux.
"""

import argparse
from pathlib import Path

from benchmarks.compact_ingredients import VARIABLE, VARIANTS
from benchmarks.gaps import FIRST_SEED, LEAN, a_thread_on_each_core, table
from benchmarks.runs import AS_CONFIGURED, KEEP_MEMORY, experiment, reference_data, train

COMMON = ("precision=bf16", AS_CONFIGURED)
STATES = {"full": "optimizer.compact=false", "compact": "optimizer.compact=true"}


def shakespeare(runs: Path, seeds: int, overrides: list[str]) -> None:
    """Pretrain in both forms, seed by seed."""

    def last_loss(state: str, seed: int) -> float:
        own = [
            *experiment("shakespeare"),
            *COMMON,
            *LEAN,
            *overrides,
            STATES[state],
            f"seed={seed}",
        ]
        folder = runs / "_".join(["shakespeare", *overrides, state, str(seed)])
        return train(folder, *own, variables=KEEP_MEMORY)["val_loss"]

    with a_thread_on_each_core() as pool:
        jobs = [[pool.submit(last_loss, x, FIRST_SEED + n) for x in STATES] for n in range(seeds)]
        losses = {state: [pair[at].result() for pair in jobs] for at, state in enumerate(STATES)}
    print(*table(losses, "full"), sep="\n")


def finetune(runs: Path, overrides: list[str]) -> None:
    """Tune in both forms and in each variant. A seed would change only the order of the data."""
    common = ["experiment=finetune", f"data.path={reference_data('shakespeare')}", *COMMON, *LEAN]
    common += ["batch_size=4", "seq_len=64", "eval.max_tokens=4096", "checkpoint.best=false"]
    tuning = ["steps=50", "optimizer.lr=1e-5", *overrides]
    arms = {name: [*tuning, state] for name, state in STATES.items()}
    plugin = "plugins=[benchmarks.compact_ingredients]"
    arms |= {name: [*arms["compact"], plugin] for name in VARIANTS}
    arms["before"] = ["steps=1", "optimizer.lr=1e-30"]

    def last_loss(name: str) -> float:
        folder = runs / "_".join(["finetune", *overrides, name])
        variables = KEEP_MEMORY | {VARIABLE: name}
        return train(folder, *common, *arms[name], variables=variables)["val_loss"]

    with a_thread_on_each_core() as pool:
        losses = dict(zip(arms, pool.map(last_loss, arms), strict=True))
    print("| State | Validation loss | Gap to `full` |\n| --- | --- | --- |")
    for name, loss in losses.items():
        print(f"| {name} | {loss:.4f} | {loss / losses['full'] - 1:+.3%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["shakespeare", "finetune"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--runs", type=Path, default=Path("runs/compact"))
    args = parser.parse_intermixed_args()
    if args.part == "shakespeare":
        shakespeare(args.runs, args.seeds, args.overrides)
    else:
        finetune(args.runs, args.overrides)


if __name__ == "__main__":
    main()
