"""One run, top to bottom: mesh, data, state, loop, summary."""

import contextlib
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from fp8train.config.schema import Config
from fp8train.data.cache import default_cache_dir
from fp8train.data.corpus import Corpus
from fp8train.data.images import Images
from fp8train.data.text_format import TextFormat
from fp8train.errors import Diverged, UsageError
from fp8train.precision.recipe import build_recipe
from fp8train.sharding.compiler import keep_compiles_in
from fp8train.sharding.devices import local_mesh
from fp8train.sharding.layout import Layout
from fp8train.telemetry.console import say, say_facts
from fp8train.training import describe
from fp8train.training.checkpoint.items import Packer
from fp8train.training.checkpoint.manifest import FORMAT_VERSION, Progress
from fp8train.training.checkpoint.restore import resume
from fp8train.training.checkpoint.store import CheckpointWriter, list_checkpoints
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


def train(config: Config, *, advise: bool = True) -> Path:
    """Train, or resume the run in `config.run_dir`, and return its folder.

    Every check comes before the first write to the folder, and the quick ones before the data.
    `advise` says what to type next.
    """
    build_recipe(config.precision)
    if config.compile_cache:
        keep_compiles_in(default_cache_dir() / "xla")
    mesh = local_mesh(config.mesh_shape)
    Layout(mesh, config.rules).check_batch(config.batch_size, config.accumulate)
    check_origin(config)
    config, data = open_data(config)
    program = Program(config, mesh)
    text = TextFormat.of_run(config, data) if isinstance(data, Corpus) else None
    sampler = Sampler(program, text) if text and config.eval.prompt else None
    program.lower_step()  # JAX keeps the trace.

    with claim(config.run_dir) as folder:
        guard = Guard(folder.path, config, data)
        while True:  # once, and again after each recovery
            if (widened := guard.widened()) != program.config:
                program = _rebuilt(program, widened, folder)
                sampler = Sampler(program, text) if text and sampler else None
            packer, manifest = Packer(program), manifest_of(program, data)
            if not (started := _start(program, packer, data, text, folder)):
                return folder.path
            step, state, progress = started
            guard.follow(program, progress.step)
            recorder = Recorder(folder.path, program.config, progress)
            writer = CheckpointWriter(folder.path, config.checkpoint, packer, manifest)
            with SampleLog(folder.path, progress.step, sampler) as samples:
                loop = Loop(program, step, data, recorder, writer, guard, progress, samples.add)
                if _supervise(loop, state, folder, advise):
                    break
        quoted = shlex.quote(str(folder.path))
        if advise:
            say(f"finished. To see it: fp8train report {quoted}, or tensorboard --logdir {quoted}")
        if advise and text and text.chat:
            say(f"To talk to it: fp8train generate {quoted} --chat --prompt Hello")
        return folder.path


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
    data: Corpus | Images,
    text: TextFormat | None,
    folder: RunFolder,
) -> tuple[jax.stages.Compiled, TrainState, Progress] | None:
    """The step, and the state from which the run goes on; or None, if it has finished."""
    config, manifest = program.config, manifest_of(program, data)
    assert config.steps
    restored = resume(folder.path, packer, manifest, config.steps)
    state, progress = restored or (None, Progress(0, data.start()))
    if progress.step == config.steps and folder.summary().get("status") == "finished":
        say(f"{folder.path} has finished its {config.steps} steps. Raise steps to go on.")
        return None
    if state is None:
        folder.check_restart(config)
        state = first_state(program, packer, manifest)

    origin = f", from {config.init_from}" if config.init_from else ""
    start = f", resumed at step {progress.step}" if restored else origin
    say_facts([*describe.run_facts(program, data), ("run", f"{folder.path}{start}")])
    folder.write_config(config)
    if text:
        text.write(folder.path / TEXT_FILES)
    say("compiling...")
    with ThreadPoolExecutor(1, "compile") as thread:  # The first step waits for all three.
        compiling = thread.submit(program.lower_step().compile)
        state = state or program.init()
        if not is_calibrated(state):
            program.calibrate.lower(program.state_shapes, program.batch_shape).compile()
    step = compiling.result()
    folder.clear_summary()
    return step, state, progress


def _supervise(loop: Loop, state: TrainState, folder: RunFolder, advise: bool) -> bool:
    """Run the loop, close what it writes to on every way out, and record how it ended.

    False if the guard has rolled the run back.
    """
    with stop_when_safe() as stop_requests:
        try:
            with contextlib.closing(loop.recorder), contextlib.closing(loop.checkpoints):
                loop.run(state, stop_requests)
        except Alarm as alarm:
            trouble = alarm.trouble
        except Stopped:
            _summarize(loop, folder, "stopped")
            again = shlex.quote(f"run_dir={folder.path}")
            how = f" To resume, run the same command with {again}" * advise
            say(f"saved step {loop.progress.step}.{how}")
            raise
        except Diverged as error:
            _summarize(loop, folder, "diverged")
            saved = max(list_checkpoints(folder.path), default=None)
            kept = f"The checkpoint of step {saved} is intact" if saved else "No step was saved"
            raise Diverged(f"training diverged: {error}. {kept}. {loop.guard.advice}") from None
        else:
            _summarize(loop, folder, "finished")
            return True
    if stop_requests:  # A troubled state is not worth saving. The resumed run meets it again.
        raise stop_requests[0]
    try:
        loop.guard.act(trouble)
    except Diverged:
        _summarize(loop, folder, "diverged")
        raise
    return False


def _summarize(loop: Loop, folder: RunFolder, status: str) -> None:
    program, progress = loop.program, loop.progress
    folder.write_summary(
        {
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
    )
