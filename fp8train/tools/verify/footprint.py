"""Reads a device's peak memory in each part of a run from compiles."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.models.base import filling
from fp8train.parallel.host_array import device_bytes
from fp8train.parallel.memory import peak_bytes
from fp8train.parallel.placement import shard_bytes
from fp8train.runs.checkpoint.assembly import Assembly
from fp8train.runs.checkpoint.items import Survey, stored_slots
from fp8train.runs.checkpoint.staging import Staging, converts
from fp8train.training.step import Program


def beside_the_step(program: Program) -> dict[str, int]:
    """Return the peak memory of each program that a run calls, other than the step.

    A plain save and a load are left out: the step's gradients alone take more than either adds.
    """
    config, state, batch = program.config, program.state_shapes, program.batch_shape
    shape = program.rows_shape.shape[1:]
    sharding = program.layout.sharding(("batch",), shape[:1])
    rows = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)
    lengths = jax.ShapeDtypeStruct(shape[:1], jnp.int32, sharding=sharding)
    calls: dict[str, tuple[Any, ...]] = {}
    calls["evaluation"] = program.evaluate, state.model_arrays, state.scales, rows, lengths
    if any(name.endswith(".scale") for name in state.scales):
        calls["calibration"] = program.calibrate, state, batch
    if program.window_shapes() and config.diagnostics.every:
        calls["diagnostics"] = program.diagnose, state, batch
    if not program.recipe.observes_each_step:
        calls["statistics"] = program.survey, state, batch

    held = device_bytes([state, batch])
    peaks = {"start": peak_bytes(program.init.lower().compile())}
    if program.skeleton.frozen:
        peaks["start"] = held + _loading_the_base(program)
    for name, (function, *arguments) in calls.items():
        peaks[name] = held + made_by(function.lower(*arguments).compile())
    if device_bytes(state) < shard_bytes(state):  # A save fetches each array from the host in turn.
        moments = (x for slot, x in stored_slots(program).items() if slot.item == "optimizer")
        peaks["save"] = held + 2 * max(map(shard_bytes, moments), default=0)
    if config.eval.prompt:  # The weights in float32, and the decoder's own copy of them.
        stored = shard_bytes(program.updater.weights)
        copy = stored * jnp.dtype(program.recipe.dtype).itemsize // 4 + shard_bytes(state.base)
        peaks["sampling"] = held + stored + copy
    return peaks


def _loading_the_base(program: Program) -> int:
    """Return the extra bytes while the largest frozen projection is read and rounded."""
    frozen, layout = program.skeleton.frozen, program.layout
    kernels = (name for name in frozen if frozen[name].role == "matrix")
    name = max(kernels, key=lambda name: math.prod(frozen[name].shape))
    fill, shapes = filling(program.skeleton, layout, name)
    parts = {x.name: x.abstract(jnp.float32, layout) for x in frozen[name].of_one_layer.parts}
    return shard_bytes(parts) + made_by(fill.lower(shapes, parts, 0).compile())


def save_bytes(program: Program) -> int:
    """Return a device's peak memory while a checkpoint is saved."""
    state, held, staging = program.state_shapes, stored_slots(program), Staging(program)
    programs = {"survey": Survey(program.layout).measure.lower(held)}
    for slot, x in held.items():
        for slab in staging.slabs[slot]:
            if converts(x, staging.shapes[slot.item][slab.part]):
                programs[slab.part] = staging.make.lower(slab, x, 0)
    return shard_bytes(state) + max(made_by(lowered.compile()) for lowered in programs.values())


def load_bytes(program: Program) -> int:
    """Return a device's peak memory while a checkpoint is loaded."""
    assembly, survey = Assembly(program), Survey(program.layout)
    scales, sizes = assembly.shapes.get("scales", {}), stored_slots(program)
    held, peak = shard_bytes(scales), shard_bytes(program.state_shapes)
    for some in assembly.rounds(assembly.shapes):
        stored = assembly.stored(some)
        both = survey.measure.lower(stored), assembly.joining(some).lower(stored, scales)
        made = max(made_by(lowered.compile()) for lowered in both)
        peak = max(peak, held + shard_bytes(stored) + made)
        held += shard_bytes([sizes[slot] for slot in some])
    return peak


def made_by(compiled: jax.stages.Compiled) -> int:
    """Return the bytes of a program's results and temporaries."""
    memory: Any = compiled.memory_analysis()
    return peak_bytes(compiled) - memory.argument_size_in_bytes
