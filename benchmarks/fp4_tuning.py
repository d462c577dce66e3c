"""Tries each ingredient of `nvfp4_forward` on Shakespeare, on other seeds than `benchmarks.gaps`.

`pretrain` pairs whole runs with bf16. `adapt` goes on from each seed's bf16 run, for a few steps in
each variant, which leaves out most of the noise that parts two whole runs. Both go on from their
--runs folder when they are started again.
"""

import argparse
from pathlib import Path

from benchmarks import fp4_variants
from benchmarks.gaps import LEAN, a_thread_on_each_core, table
from benchmarks.runs import AS_CONFIGURED, KEEP_MEMORY, experiment, train

VARIANTS: dict[str, dict[str, object]] = {
    "nvfp4_forward": {},
    "wide_backward": {"wide_backward": True},
    "searched_inputs": {"searched_inputs": True},
    "token_scales": {"token_scales": True},
    "plain_weights": {"four_over_six": False},
    "every_layer": {"wide_share": 0},
}
SHORT = ["steps=200", "optimizer.lr=5e-4", "optimizer.decay_steps=180"]


def last_loss(runs: Path, name: str, seed: int, adapts: bool) -> float:
    """Train in bf16 or in a variant, unless that has been done, and return the last loss."""
    own = ["precision=bf16"]
    if name in VARIANTS:
        own = ["precision=nvfp4_forward", "precision.recipe=fp4_variant"]
        own += [f"++precision.{key}={value}" for key, value in VARIANTS[name].items()]
        own += [f"plugins=[{fp4_variants.__name__}]"]
    own += [*experiment("shakespeare"), *LEAN, f"seed={seed}", AS_CONFIGURED]
    own += [*SHORT, f"init_from={runs / f'bf16_{seed}'}"] * adapts
    folder = runs / f"{'adapted_' * adapts}{name}_{seed}"
    return train(folder, *own, variables=KEEP_MEMORY)["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["pretrain", "adapt"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--runs", type=Path, default=Path("runs/fp4_tuning"))
    args = parser.parse_args()
    arms, adapts = ["bf16", *args.variants], args.part == "adapt"
    with a_thread_on_each_core() as pool:
        list(pool.map(lambda seed: last_loss(args.runs, "bf16", seed, False), args.seeds))
        jobs = [[pool.submit(last_loss, args.runs, x, n, adapts) for x in arms] for n in args.seeds]
        losses = {name: [own[at].result() for own in jobs] for at, name in enumerate(arms)}
    print(*table(losses), sep="\n")


if __name__ == "__main__":
    main()
