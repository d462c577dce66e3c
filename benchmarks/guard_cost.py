"""The step's time with the guard and the diagnostics on, over that with neither."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fp8train.parallel.devices import local_mesh
from fp8train.runs.settings import load_config
from fp8train.tools.bench.timing import interleave
from fp8train.tracking.statistics import diagnostics
from fp8train.tracking.tracker import RunInfo
from fp8train.tracking.trackers.tensorboard import Board
from fp8train.training.build import build_program
from fp8train.training.guard.policy import Guard
from fp8train.training.inputs import open_data
from fp8train.training.step import Program


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--burst", type=int, default=10, help="steps in each timing")
    args = parser.parse_intermixed_args()
    config, data = open_data(load_config(args.overrides))
    mesh = local_mesh(config.mesh_shape)
    guarded = build_program(config, mesh)
    bare = build_program(replace(config, guard=replace(config.guard, action="off")), mesh)
    batch = guarded.place(data.batch(data.start(), config.batch_size)[0])
    state, window = guarded.init(), guarded.empty_window()
    state = state._replace(scales=guarded.calibrate(state, batch))

    def burst(program: Program, guard: Guard) -> Any:
        """As in the loop, the host reads one step's metrics while the next step runs."""
        nonlocal state, window
        earlier = None
        for step in range(args.burst):
            state, window, metrics = program.step(state, window, batch)
            if earlier:
                guard.see(step, jax.device_get(earlier))
            earlier = metrics
        return guard.see(args.burst, jax.device_get(earlier))

    with tempfile.TemporaryDirectory() as folder:
        board = Board(RunInfo(Path(folder), {}, resume_after=0))
        runs: dict[str, Callable[[], Any]] = {}
        for name, program in (("bare", bare), ("guarded", guarded)):
            guard = Guard(Path(folder), program.config, data)
            guard.follow(program, 0, None, None)
            runs[name] = functools.partial(burst, program, guard)
        runs["diagnostics"] = lambda: board.log_diagnostics(
            1, diagnostics(guarded.diagnose(state, batch), guarded.skeleton.sites)
        )
        seconds = interleave(runs, args.rounds)
        board.close()

    step, every = seconds["bare"] / args.burst, config.diagnostics.every or np.inf
    watching = np.median(seconds["guarded"] / seconds["bare"])
    looking = np.median(seconds["diagnostics"] / step)
    print(f"Measured on {guarded.device.device_kind}: a step takes {1000 * np.median(step):.2f} ms")
    print(f"the guard: {watching:.3f}x; diagnostics: {looking:.1f} steps' time, every {every}")
    print(f"together: {watching + looking / every:.3f}x")


if __name__ == "__main__":
    main()
