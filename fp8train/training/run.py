"""One run, top to bottom: devices, resolved config and data, checked backend, state, steps."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from fp8train.config.memory import reserve_memory
from fp8train.config.schema import Config
from fp8train.data.text_format import TextFormat
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.compile_cache import agree_on_cache, keep_compiles
from fp8train.parallel.devices import global_mesh
from fp8train.parallel.links import check_links
from fp8train.parallel.stopping import compile_limit, watched
from fp8train.precision.recipe import build_recipe
from fp8train.runs import preflight
from fp8train.runs.checkpoint.writer import CheckpointWriter
from fp8train.runs.folder import check_run_dir, claim
from fp8train.runs.mirror.background import mirrored
from fp8train.runs.origin import manifest_of
from fp8train.runs.record import earlier_choice
from fp8train.tracking.console import say
from fp8train.tracking.tracker import TRACKERS
from fp8train.training.build import build_program
from fp8train.training.ending import say_farewell, supervise
from fp8train.training.guard.policy import Guard
from fp8train.training.loop import Loop
from fp8train.training.recorder import Recorder
from fp8train.training.resolve import fit_to_memory, resolve
from fp8train.training.start import Starter
from fp8train.training.step import Program


def train(
    config: Config, sampler: Callable[[Program, TextFormat], Any], *, advise: bool = True
) -> Path:
    """Train, or resume the run in `config.run_dir`, and return its folder.

    Every check comes before the first write to the folder, and the quick ones before the data.
    `sampler` makes the function that continues `eval.prompt`. `advise` says what to type next.
    """
    mesh = _devices(config)
    resolved = resolve(config, mesh)

    if (device := mesh.local_devices[0]).platform == "gpu":
        say("checking the kernels...")
    program = build_program(resolved.config, mesh, chosen=earlier_choice(config, device))
    (config, inputs, beginning), program = fit_to_memory(resolved, program)
    links = check_links(mesh, config.timeout.step)  # JAX now takes the memory that the check had.
    data = inputs.data
    text = program.objective.text_format(data)
    sample = sampler(program, text) if config.eval.prompt else None
    if not (config.run_path and config.run_path.exists()):
        program.lower_step()  # A step that cannot be traced leaves no folder. JAX keeps the trace.

    with claim(config.run_dir) as folder, mirrored(folder, config) as mirror:
        preflight.check_shared(folder.path, config.timeout.peer)
        guard = Guard(folder.path, config, data)
        starter = Starter(folder, inputs, text, guard, program, links, beginning)
        while start := starter():  # once, and again after each recovery
            if starter.program is not program:
                program = starter.program
                sample = sample and sampler(program, text)
            config, progress = program.config, start.progress
            guard.follow(program, progress.step, start.base, starter.beginning)
            recorder = Recorder(folder.path, program, progress.step)
            manifest = manifest_of(config, data, start.base)
            writer = CheckpointWriter(folder.path, program, manifest, config.checkpoint, mirror)
            mirror.follow()
            with contextlib.ExitStack() as stack:
                stack.callback(recorder.finish)
                watchdog = stack.enter_context(watched())
                parts = (start.driver, recorder, writer, guard, watchdog, sample)
                loop = Loop(program, start.step, *parts, progress, start.scores)
                if supervise(loop, start, folder, advise):
                    break
        if not start:
            mirror.settle()
        elif advise:
            say_farewell(folder.path, loop, chats=bool(text and text.chat))
        return folder.path


def _devices(config: Config) -> Mesh:
    """Make the checks that need no device, and then start JAX's backend and build the mesh."""
    build_recipe(config.precision)
    check_run_dir(config.run_dir)
    preflight.check_settings(config)
    for name in config.trackers:
        TRACKERS.find(name, "trackers").check()
    reserve_memory()
    mesh = global_mesh(config.mesh_shape, current_group().hosts)
    if config.compile_cache:
        keep_compiles()
    with compile_limit(config.timeout.compile):
        agree_on_cache(mesh)
    return mesh
