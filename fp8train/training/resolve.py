"""Fills in a config's blanks: from a begun run, the data, the first weights and the memory."""

import contextlib
import math
from dataclasses import asdict
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from fp8train.config.memory import host_memory_bytes
from fp8train.config.schema import Config
from fp8train.errors import warn
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.layout import Layout
from fp8train.parallel.memory import peak_bytes
from fp8train.parallel.stopping import compile_limit
from fp8train.precision.recipe import build_recipe
from fp8train.runs import preflight
from fp8train.runs.begun import as_begun, begun_or_inherited
from fp8train.runs.checkpoint.manifest import Damaged, read_manifest, read_progress
from fp8train.runs.checkpoint.store import list_checkpoints
from fp8train.runs.extension import note_longer_rows
from fp8train.runs.folder import stored_config
from fp8train.runs.origin import Beginning, check_origin
from fp8train.tracking.console import say
from fp8train.training import fitting
from fp8train.training.build import build_program
from fp8train.training.inputs import Inputs
from fp8train.training.start import begin
from fp8train.training.step import Program


class Resolved(NamedTuple):
    """A config with no blanks, and what was opened to fill them in."""

    config: Config
    inputs: Inputs
    beginning: Beginning | None  # None if the run has a checkpoint of its own


def resolve(config: Config, mesh: Mesh) -> Resolved:
    """Fill in every blank of a loaded config. What can be refused without the data comes first."""
    config, recipe = fitting.assumed(as_begun(config), mesh.shape), build_recipe(config.precision)
    Layout(mesh, config.rules).check_batch(config.batch_size, config.accumulate)
    preflight.check_recipe(asdict(config), recipe)
    preflight.check_memory(config, recipe, mesh)
    with current_group().leader_first():  # It downloads what the others then only read.
        check_origin(config)
    inputs = Inputs(config, begun_or_inherited(config), mesh.shape)
    preflight.check_data(inputs.data.identity())
    resolved = _with_length(inputs, mesh)
    if resolved.beginning and (parent := resolved.beginning.checkpoint):
        note_longer_rows(resolved.config, parent)
    return resolved


def _with_length(inputs: Inputs, mesh: Mesh) -> Resolved:
    """Find where the run starts, and so where it ends."""
    if steps := current_group().decide(lambda: _resumed_length(inputs)):
        return Resolved(inputs.resolved(steps), inputs, None)
    beginning = begin(inputs, Layout(mesh, inputs.asked.rules))
    return Resolved(inputs.resolved(inputs.last_step(beginning.progress)), inputs, beginning)


def _resumed_length(inputs: Inputs) -> int | None:
    """The last step of a run that has checkpoints. The resume says what is wrong with any."""
    if not ((run := inputs.asked.run_path) and (checkpoints := list_checkpoints(run))):
        return None
    for path in reversed(checkpoints.values()):
        with contextlib.suppress(Damaged):
            read_manifest(path)  # It refuses a newer format, whose progress may not be readable.
            return max(inputs.last_step(read_progress(path), stored_config(run)), 1)
    return inputs.last_step()


def fit_to_memory(resolved: Resolved, program: Program) -> tuple[Resolved, Program]:
    """Shrink the sizes that are `auto` until the step fits the devices."""
    mesh, wanted = program.layout.mesh, resolved.config.seq_len
    if not fitting.is_auto(resolved.inputs.asked):
        return resolved, program
    say("fitting the batch to the memory...")
    while (smaller := fitting.smaller(resolved.inputs.asked, mesh.shape)) and not _fits(program):
        resolved = _with_length(resolved.inputs.resized(smaller), mesh)
        program = build_program(resolved.config, mesh)
    if (length := resolved.config.seq_len) < wanted:
        warn(f"rows of {wanted:,} tokens do not fit, so seq_len is {length:,}.")
    return resolved, program


def room_of(device: Any, neighbours: int) -> float:
    """The bytes that a program may take on a device. A CPU's `neighbours` share the host's."""
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory_bytes() / neighbours


def _fits(program: Program) -> bool:
    devices = program.layout.mesh.local_devices
    try:
        with compile_limit(program.config.timeout.compile):
            needed: float = peak_bytes(program.lower_step().compile())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        needed = math.inf
    # An allocator's gaps, and a save, take the rest.
    return all(current_group().gather(needed < 0.92 * room_of(devices[0], len(devices))))
