"""One run, top to bottom: mesh, data, state, loop, summary."""

import contextlib
import math
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from fp8train.cluster.group import current_group
from fp8train.compat import cached_programs_can_use_gloo
from fp8train.config.schema import Config
from fp8train.data.cache import default_cache_dir
from fp8train.data.corpus import Corpus
from fp8train.data.images import Images
from fp8train.data.text_format import TextFormat
from fp8train.errors import Diverged, UsageError
from fp8train.precision.recipe import build_recipe
from fp8train.sharding.compiler import keep_compiles_in
from fp8train.sharding.devices import global_mesh
from fp8train.sharding.layout import Layout
from fp8train.telemetry.console import say, say_facts
from fp8train.training import describe, preflight
from fp8train.training.checkpoint.items import Packer
from fp8train.training.checkpoint.manifest import FORMAT_VERSION, Manifest, Progress
from fp8train.training.checkpoint.restore import resume
from fp8train.training.checkpoint.store import CheckpointWriter, agreed_checkpoints
from fp8train.training.folder import TEXT_FILES, RunFolder, claim
from fp8train.training.guard.policy import Alarm, Guard
from fp8train.training.inputs import open_data
from fp8train.training.loop import Loop
from fp8train.training.origin import check_origin, first_state, manifest_of
from fp8train.training.recorder import Recorder
from fp8train.training.samples import SampleLog, Sampler
from fp8train.training.signals import Stopped, stop_when_safe
from fp8train.training.state import TrainState, is_calibrated
from fp8train.training.step import Program
from fp8train.training.stopping import StopVote, watched


def train(config: Config, *, advise: bool = True) -> Path:
    """Train, or resume the run in `config.run_dir`, and return its folder.

    Every check comes before the first write to the folder, and the quick ones before the data.
    `advise` says what to type next.
    """
    group = current_group()
    build_recipe(config.precision)
    preflight.check_settings(config)
    mesh = global_mesh(config.mesh_shape, group.hosts)
    _keep_compiles(config)
    Layout(mesh, config.rules).check_batch(config.batch_size, config.accumulate)
    preflight.check_collectives(mesh, config.timeout.step)
    with group.leader_first():  # It fills the caches, which the others then only read.
        check_origin(config)
        config, data = open_data(config)
    preflight.check_data(data.identity())
    program = Program(config, mesh)
    text = TextFormat.of_run(config, data) if isinstance(data, Corpus) else None
    sampler = Sampler(program, text) if text and config.eval.prompt else None
    program.lower_step()  # JAX keeps the trace.

    with claim(config.run_dir) as folder:
        preflight.check_shared(folder.path, config.timeout.peer)
        guard = Guard(folder.path, config, data)
        while True:  # once, and again after each recovery
            if (widened := guard.widened()) != program.config:
                program = _rebuilt(program, widened, folder)
                sampler = Sampler(program, text) if text and sampler else None
            packer, manifest = Packer(program), manifest_of(program, data)
            if not (started := _start(program, packer, manifest, data, text, folder)):
                return folder.path
            step, state, progress = started
            guard.follow(program, progress.step)
            recorder = Recorder(folder.path, program.config, progress)
            writer = CheckpointWriter(folder.path, config.checkpoint, packer, manifest)
            with watched() as watchdog, SampleLog(folder.path, progress.step, sampler) as samples:
                parts = (recorder, writer, guard, watchdog)
                loop = Loop(program, step, data, *parts, progress, samples.add)
                if _supervise(loop, state, folder, advise):
                    break
        quoted = shlex.quote(str(folder.path))
        if advise:
            say(f"finished. To see it: fp8train report {quoted}, or tensorboard --logdir {quoted}")
        if advise and text and text.chat:
            say(f"To talk to it: fp8train generate {quoted} --chat --prompt Hello")
        return folder.path


def _keep_compiles(config: Config) -> None:
    folder = default_cache_dir() / "xla"
    over_gloo = current_group().count > 1 and jax.default_backend() == "cpu"
    if over_gloo and not cached_programs_can_use_gloo():
        jax.config.update("jax_enable_compilation_cache", False)
    elif config.compile_cache and preflight.can_keep_compiles(folder):
        keep_compiles_in(folder)


def _rebuilt(program: Program, widened: Config, folder: RunFolder) -> Program:
    try:
        rebuilt = Program(widened, program.layout.mesh)
    except UsageError as error:
        raise UsageError(
            f"{folder.path} holds a run of another model: what its guard widened does not exist "
            "in this one. Restore the model's settings, or choose a new run_dir."
        ) from error
    rebuilt.step_traces = program.step_traces
    return rebuilt


def _start(
    program: Program,
    packer: Packer,
    manifest: Manifest,
    data: Corpus | Images,
    text: TextFormat | None,
    folder: RunFolder,
) -> tuple[jax.stages.Compiled, TrainState, Progress] | None:
    """The step, and the state from which the run goes on; or None, if it has finished."""
    config, group = program.config, current_group()
    assert config.steps
    restored = resume(folder.path, packer, manifest, config.steps)
    state, progress = restored or (None, Progress(0, data.start()))
    if progress.step == config.steps and group.decide(folder.summary).get("status") == "finished":
        say(f"{folder.path} has finished its {config.steps} steps. Raise steps to go on.")
        return None
    if state is None:
        group.decide(lambda: folder.check_restart(config))
        state = first_state(program, packer, manifest)
    group.decide(lambda: preflight.check_room(folder.path, config, packer.shapes))

    origin = f", from {config.init_from}" if config.init_from else ""
    start = f", resumed at step {progress.step}" if restored else origin
    say_facts([*describe.run_facts(program, data), ("run", f"{folder.path}{start}")])
    if group.leads:
        folder.write_config(config)
    if group.leads and text:
        text.write(folder.path / TEXT_FILES)
    say("compiling...")
    with ThreadPoolExecutor(1, "compile") as thread:  # The first step waits for all three.
        compiling = thread.submit(program.lower_step().compile)
        state = state or program.init()
        if not is_calibrated(state):
            program.calibrate.lower(program.state_shapes, program.batch_shape).compile()
    step = compiling.result()
    group.decide(folder.clear_summary)  # All have compiled before any waits in a collective.
    return step, state, progress


def _supervise(loop: Loop, state: TrainState, folder: RunFolder, advise: bool) -> bool:
    """Run the loop, close what it writes to on every way out, and record how it ended.

    False if the guard has rolled the run back.
    """
    with stop_when_safe() as stop_requests:
        vote = StopVote(loop.program.layout, stop_requests)
        try:
            with contextlib.closing(loop.recorder), contextlib.closing(loop.checkpoints):
                try:
                    loop.run(state, vote)
                finally:
                    loop.watchdog.expect("the last save", loop.program.config.timeout.other)
        except Alarm as alarm:
            trouble = alarm.trouble
        except Stopped:
            again = shlex.quote(f"run_dir={folder.path}")
            how = f" To resume, run the same command with {again}" * advise
            say(f"saved step {loop.progress.step}.{how}")
            _summarize(loop, folder, "stopped")
            raise
        except Diverged as error:
            _summarize(loop, folder, "diverged")
            saved = max(agreed_checkpoints(folder.path), default=None)
            kept = f"The checkpoint of step {saved} is intact" if saved else "No step was saved"
            raise Diverged(f"training diverged: {error}. {kept}. {loop.guard.advice}") from None
        else:
            _summarize(loop, folder, "finished")
            return True
    if stop := vote.ask_now():  # A troubled state is not worth saving. A resume meets it again.
        raise stop
    loop.watchdog.expect("the guard's replay", math.inf)  # It may go back many steps.
    try:
        loop.guard.act(trouble)
    except Diverged:
        _summarize(loop, folder, "diverged")
        raise
    return False


def _summarize(loop: Loop, folder: RunFolder, status: str) -> None:
    """No process goes on, and so ends the others, until process 0 has written it."""
    current_group().decide(lambda: folder.write_summary(_summary(loop, status)))


def _summary(loop: Loop, status: str) -> dict[str, Any]:
    program, progress = loop.program, loop.progress
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "step": progress.step,
        "parameters": describe.parameter_count(program),
        "tokens": sum(progress.rows.values()) * program.config.seq_len,
        "skipped_steps": progress.skipped,
        **loop.recorder.totals(),
        "step_compilations": program.step_traces,
        **describe.environment(program),
    }
