"""Builds the real training step in each recipe, to be timed on random tokens."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from fp8train.config.schema import Config
from fp8train.errors import warn
from fp8train.parallel.memory import peak_bytes
from fp8train.runs.base import Base
from fp8train.runs.state import TrainState, is_calibrated
from fp8train.tools.bench.timing import Contender
from fp8train.training.abstract import model_flops
from fp8train.training.build import build_program, with_frozen
from fp8train.training.step import Program


def step_contenders(configs: dict[str, Config], mesh: Mesh) -> tuple[dict[str, Contender], float]:
    """Return the step of each resolved config that fits the device, and a step's FLOPs."""
    # Recipes that hold weights and moments alike take turns on one copy of them.
    shared: dict[str, TrainState] = {}
    room = (mesh.devices.flat[0].memory_stats() or {}).get("bytes_limit", np.inf)
    programs = {name: build_program(config, mesh) for name, config in configs.items()}
    with ThreadPoolExecutor(thread_name_prefix="compile") as threads:
        steps = list(threads.map(compile_ahead, programs.values()))
    contenders = {}
    for (name, program), step in zip(programs.items(), steps, strict=True):
        if peak_bytes(step) > room:
            warn(f"{name} is left out: its step needs {peak_bytes(step) / 2**30:.1f} GiB.")
        else:
            contenders[name] = _contender(program, step, shared)
    return contenders, model_flops(program.config)


def compile_ahead(program: Program) -> jax.stages.Compiled:
    """Compile and return the step. The programs that run before it go into JAX's cache."""
    program.init.lower().compile()
    if program.state_shapes.scales:
        program.calibrate.lower(program.state_shapes, program.batch_shape).compile()
    return program.lower_step().compile()


def _contender(program: Program, step: jax.stages.Compiled, shared: dict[str, Any]) -> Contender:
    classes = program.objective.classes
    rng, window = np.random.default_rng(0), program.empty_window()

    def batch() -> Any:
        """Draw a new batch: an old one is soon learnt, and tiny gradients multiply faster."""
        return program.place(rng.integers(classes or 1, size=program.rows_shape.shape, dtype="i4"))

    shapes, config = program.state_shapes, program.config
    kind = str(jax.tree.map(lambda x: x.dtype, shapes[:2])) + str(shapes.base)
    if kind not in shared:
        shared[kind] = program.init()
        if shapes.base:
            base = Base(config.model, {"seed": config.seed}) if program.skeleton.frozen else None
            shared[kind] = with_frozen(program, shared[kind], base)
    own = program.jit(lambda: program.new_state()[2:4], out_shardings=program.layout.replicated)()

    def current() -> TrainState:
        return shared[kind]._replace(scales=own[0], counters=own[1])

    if not is_calibrated(current()):
        own = (program.calibrate(current(), batch()), own[1])

    def run() -> Any:
        nonlocal own, window
        shared[kind], window, _ = step(current(), window, batch())
        own = shared[kind][2:4]
        return shared[kind]

    return Contender(run, peak_bytes(step), emulated=program.emulated)
