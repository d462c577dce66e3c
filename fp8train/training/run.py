"""One run, top to bottom: mesh, data, state, loop, summary."""

import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fp8train.config.model import ModelConfig
from fp8train.config.schema import Config
from fp8train.data.cache import default_cache_dir
from fp8train.data.corpus import Corpus
from fp8train.data.images import Images
from fp8train.data.text_format import TextFormat
from fp8train.errors import Diverged
from fp8train.hub import ModelFiles
from fp8train.models import portable
from fp8train.models.huggingface import Safetensors
from fp8train.precision.recipe import build_recipe
from fp8train.sharding.compiler import keep_compiles_in
from fp8train.sharding.devices import local_mesh
from fp8train.sharding.layout import Layout
from fp8train.telemetry.console import say, say_facts
from fp8train.training import describe
from fp8train.training.checkpoint.items import Packer
from fp8train.training.checkpoint.manifest import FORMAT_VERSION, Manifest, Progress
from fp8train.training.checkpoint.restore import resume, start_from
from fp8train.training.checkpoint.store import CheckpointWriter, list_checkpoints
from fp8train.training.folder import TEXT_FILES, RunFolder, claim
from fp8train.training.inputs import open_data
from fp8train.training.loop import Loop
from fp8train.training.recorder import Recorder
from fp8train.training.samples import SampleLog, Sampler
from fp8train.training.signals import Stopped, stop_when_safe
from fp8train.training.state import Arrays, TrainState, is_calibrated
from fp8train.training.step import Program


def train(config: Config) -> Path:
    """Train, or resume the run in `config.run_dir`, and return its folder.

    Every check comes before the first write to the folder, and the quick ones before the data.
    """
    build_recipe(config.precision)
    if config.compile_cache:
        keep_compiles_in(default_cache_dir() / "xla")
    mesh = local_mesh(config.mesh_shape)
    Layout(mesh, config.rules).check_batch(config.batch_size, config.accumulate)
    pretrained = _pretrained_weights(config)
    config, data = open_data(config)
    program = Program(config, mesh)
    assert config.steps
    packer, manifest = Packer(program), _manifest(program, data)
    text = TextFormat.of_run(config, data) if isinstance(data, Corpus) else None
    sampler = Sampler(program, text) if text and config.eval.prompt else None
    lowered = program.lower_step()

    with claim(config.run_dir) as folder:
        restored = resume(folder.path, packer, manifest, config.steps)
        state, progress = restored or (None, Progress(0, data.start()))
        if progress.step == config.steps and folder.summary().get("status") == "finished":
            say(f"{folder.path} has finished its {config.steps} steps. Raise steps to go on.")
            return folder.path
        if state is None:
            folder.check_restart(config)
        if state is None and config.init_from:
            state = start_from(config.init_from, packer, manifest)
        if state is None and pretrained:
            state = packer.unpack({"weights": pretrained(program.layout)})

        origin = f", from {config.init_from}" if config.init_from else ""
        start = f", resumed at step {progress.step}" if restored else origin
        say_facts([*describe.run_facts(program, data), ("run", f"{folder.path}{start}")])
        folder.write_config(config)
        if text:
            text.write(folder.path / TEXT_FILES)
        say("compiling...")
        with ThreadPoolExecutor(1, "compile") as thread:  # The first step waits for all three.
            compiling = thread.submit(lowered.compile)
            state = state or program.init()
            if not is_calibrated(state):
                program.calibrate.lower(program.state_shapes, program.batch_shape).compile()
        step = compiling.result()

        folder.clear_summary()
        recorder = Recorder(folder.path, config, progress)
        writer = CheckpointWriter(folder.path, config.checkpoint, packer, manifest)
        with SampleLog(folder.path, progress.step, sampler) as samples:
            loop = Loop(program, step, data, recorder, writer, progress, samples.add)
            _supervise(loop, state, folder)
        if text and text.chat:
            quoted = shlex.quote(str(folder.path))
            say(f"To talk to it: fp8train generate {quoted} --chat --prompt Hello")
        return folder.path


def _pretrained_weights(config: Config) -> Callable[[Layout], Arrays] | None:
    """What loads them, once their files are checked; or None, if the run starts elsewhere."""
    model = config.model
    if not (isinstance(model, ModelConfig) and model.pretrained) or config.init_from:
        return None
    if config.run_dir and list_checkpoints(Path(config.run_dir).expanduser()):
        return None
    return functools.partial(
        portable.stack, Safetensors(ModelFiles(model.pretrained), model), model
    )


def _manifest(program: Program, data: Corpus | Images) -> Manifest:
    model = dataclasses.asdict(program.config.model)
    model.pop("remat", None)  # It changes how gradients are computed, not what the model is.
    model.pop("pretrained", None)  # A model's folder may move, as a corpus may.
    return Manifest({"model": model} | data.identity(), dict(program.config.precision), {})


def _supervise(loop: Loop, state: TrainState, folder: RunFolder) -> None:
    """Run the loop, close what it writes to on every way out, and record how it ended."""
    with stop_when_safe() as stop_requests:
        try:
            with contextlib.closing(loop.recorder), contextlib.closing(loop.checkpoints):
                loop.run(state, stop_requests)
        except Stopped:
            _summarize(loop, folder, "stopped")
            again = shlex.quote(f"run_dir={folder.path}")
            say(f"saved step {loop.progress.step}. To resume, run the same command with {again}")
            raise
        except Diverged as error:
            _summarize(loop, folder, "diverged")
            saved = max(list_checkpoints(folder.path), default=None)
            kept = f"The checkpoint of step {saved} is intact" if saved else "No step was saved"
            raise Diverged(f"training diverged: {error}. {kept}. Lower optimizer.lr.") from None
        _summarize(loop, folder, "finished")
    say(f"finished. To see it: tensorboard --logdir {shlex.quote(str(folder.path))}")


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
