"""How far each recipe's gradients lie from float32's, along one bf16 run on Shakespeare.

All recipes see the same weights and batches, so this has none of the noise that parts two runs.
The error of a window's sum is what training cannot average away. The slope is below 1 if a recipe
shrinks the gradients. Each figure is a mean over the model's weights.
"""

import argparse
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np

from benchmarks.runs import experiment
from fp8train import BlockScaling, Role, register_recipe
from fp8train.models.stored import Arrays
from fp8train.parallel.devices import local_mesh
from fp8train.precision.operand import Operand
from fp8train.precision.scales import with_draws
from fp8train.runs.settings import load_config
from fp8train.training.build import build_program
from fp8train.training.inputs import open_data
from fp8train.training.step import Batch, Program

RECIPES = ["bf16", "fp8", "fp8_current", "fp8_block", "mxfp8", "nvfp4", "nvfp4_forward"]


@dataclass(frozen=True, kw_only=True)
class OneRole(BlockScaling):
    """`fp8_block` for one of a layer's three tensors. The other two stay wide."""

    only: Literal["input", "weight", "gradient"]

    def operand(self, x: jax.Array, role: Role, *more: Any, **how: Any) -> Any:
        operand, seen = super().operand(x, role, *more, **how)
        return operand if role.name.lower() == self.only else Operand(x.astype(self.dtype)), seen


class Follower:
    """One recipe's gradients at another run's weights. It keeps its own scales."""

    def __init__(self, program: Program) -> None:
        self._program, self._state = program, program.init()
        self._gradients = program.jit(lambda *arrays: program.gradients(*arrays, probing=False)[1])

    def at(self, step: int, weights: Arrays, earlier: Batch, batch: Batch) -> Arrays:
        state = self._state._replace(weights=weights)
        if self._program.recipe.init():  # Delayed scales come from the batches before.
            state = state._replace(scales=self._program.calibrate(state, earlier))
        self._state = state
        scales = with_draws(state.scales, self._program.config.seed, jax.numpy.int32(step))
        return jax.device_get(self._gradients(weights, scales, batch))


def figures(found: list[Arrays], exact: list[Arrays]) -> np.ndarray:
    """The relative error of a step's gradient, that of the steps' sum, and the slope."""

    def of_weight(name: str) -> list[Any]:
        own, true = (np.stack([step[name] for step in x], dtype=float) for x in (found, exact))
        norm, error = np.linalg.norm, own - true
        return [
            norm(error) / norm(true),
            norm(error.sum(0)) / norm(true.sum(0)),
            np.vdot(own, true) / np.vdot(true, true),
        ]

    return np.mean([of_weight(name) for name in exact[0]], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--starts", type=int, nargs="+", default=[200, 1300], help="of the windows")
    parser.add_argument("--window", type=int, default=50, help="steps")
    args = parser.parse_intermixed_args()
    common = [*experiment("shakespeare"), *args.overrides]
    config, data = open_data(load_config([*common, "precision=bf16"]))
    mesh = local_mesh(config.mesh_shape)

    register_recipe("one_role", OneRole)
    sections = {x: load_config([*common, f"precision={x}"]).precision for x in ["fp32", *RECIPES]}
    for role in (role.name.lower() for role in Role):
        sections[f"fp8_block, {role}s alone"] = {"recipe": "one_role", "only": role}
    followers = {
        name: Follower(build_program(replace(config, precision=section), mesh))
        for name, section in sections.items()
    }

    leader, position = build_program(config, mesh), data.start()
    state, window, earlier = leader.init(), leader.empty_window(), None
    found: dict[str, list[Arrays]] = {name: [] for name in followers}
    for step in range(max(args.starts) + args.window):
        rows, position = data.batch(position, config.batch_size)
        batch = leader.place(rows)
        if earlier is not None and any(0 <= step - x < args.window for x in args.starts):
            for name, follower in followers.items():
                found[name].append(follower.at(step, state.weights, earlier, batch))
        if step + 1 - args.window in args.starts:
            print(f"\n| Steps to {step + 1} | Error of a step | Error of the sum | Slope |")
            print("| --- | --- | --- | --- |")
            for name in list(followers)[1:]:
                one, summed, slope = figures(found[name], found["fp32"])
                print(f"| {name} | {one:.1%} | {summed:.1%} | {slope:.3f} |", flush=True)
            found = {name: [] for name in followers}
        (state, window, _), earlier = leader.step(state, window, batch), batch


if __name__ == "__main__":
    main()
