"""Plants an outlier that ruins FP8, and trains from it in bf16, unguarded, and by default."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.runs import train
from fp8train.parallel.devices import local_mesh
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.runs.checkpoint.writer import CheckpointWriter
from fp8train.runs.journal import Journal
from fp8train.runs.origin import Beginning, manifest_of
from fp8train.runs.settings import load_config
from fp8train.training.build import build_program
from fp8train.training.inputs import open_data


def plant(folder: Path, overrides: list[str], layer: int) -> None:
    """Write, for `init_from`, the first weights of this config with one huge row.

    The row is in the layer's down projection. Its unit is silenced, so it adds nothing to the
    output, and gets no gradient. But under one scale, the rest of the matrix rounds to zero.
    """
    config, data = open_data(load_config([*overrides, "precision=bf16"]))
    program = build_program(config, local_mesh((1, 1)))
    state = Beginning(config, data).state(program) or program.init()
    weights, gate_up, down = state.weights, "layers.mlp.gate_up.kernel", "layers.mlp.down.kernel"
    weights[gate_up] = weights[gate_up].at[layer, ..., 0].set(0)
    weights[down] = weights[down].at[layer, 0].set(1e7)
    folder.mkdir(parents=True)
    writer = CheckpointWriter(
        folder.absolute(), program, manifest_of(config, data), config.checkpoint
    )
    writer.save(state, Progress(0, data.start()))
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as experiment=shakespeare data.path=...")
    parser.add_argument("--layer", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--runs", type=Path, default=Path("runs/outlier"))
    args = parser.parse_intermixed_args()
    if not (planted := args.runs / "planted").exists():
        plant(planted, args.overrides, args.layer)
    arms = {"bf16": ["precision=bf16"], "unguarded": ["guard.action=off"], "guarded": []}

    def run(name: str) -> dict[str, Any]:
        return train(args.runs / name, *args.overrides, f"init_from={planted}", *arms[name])

    with ThreadPoolExecutor(args.jobs) as pool:
        summaries = dict(zip(arms, pool.map(run, arms), strict=True))
    print(f"Measured on {summaries['bf16']['devices']['kind']}")
    for name, summary in summaries.items():
        gap = summary["val_loss"] / summaries["bf16"]["val_loss"] - 1
        print(f"{name:<10} val_loss {summary['val_loss']:.4f}  {gap:+.2%}")
    for entry in Journal(args.runs / "guarded").entries:
        print(f"step {entry.step}, {entry.action}: {entry.message}")


if __name__ == "__main__":
    main()
