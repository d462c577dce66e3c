"""One run, top to bottom: mesh, data, state, loop, summary."""

import contextlib
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fp8train.config.memory import reserve_memory
from fp8train.config.schema import Config
from fp8train.data.text_format import TextFormat
from fp8train.errors import Diverged
from fp8train.models.lora import check_recipe
from fp8train.optim.in_pieces import check_offload
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.compile_cache import agree_on_cache, keep_compiles
from fp8train.parallel.devices import global_mesh
from fp8train.parallel.layout import Layout
from fp8train.parallel.links import check_links
from fp8train.parallel.signals import Stopped, stop_when_safe
from fp8train.parallel.stopping import StopVote, compile_limit, watched
from fp8train.precision.recipe import build_recipe
from fp8train.runs import preflight
from fp8train.runs.begun import as_begun, begun_or_inherited
from fp8train.runs.checkpoint.manifest import FORMAT_VERSION
from fp8train.runs.checkpoint.store import agreed_checkpoints, discard_after, list_checkpoints
from fp8train.runs.checkpoint.writer import CheckpointWriter
from fp8train.runs.folder import RunFolder, check_run_dir, claim
from fp8train.runs.origin import check_origin, manifest_of
from fp8train.tracking.console import say
from fp8train.tracking.tracker import TRACKERS
from fp8train.training import describe, fitting
from fp8train.training.guard.policy import Alarm, Guard
from fp8train.training.inputs import Inputs
from fp8train.training.loop import Loop
from fp8train.training.recorder import Recorder, totals
from fp8train.training.settling import settle
from fp8train.training.start import Start, Starter
from fp8train.training.step import Program


def train(
    config: Config, sampler: Callable[[Program, TextFormat], Any], *, advise: bool = True
) -> Path:
    """Train, or resume the run in `config.run_dir`, and return its folder.

    Every check comes before the first write to the folder, and the quick ones before the data.
    `sampler` makes the function that continues `eval.prompt`. `advise` says what to type next.
    """
    group, recipe = current_group(), build_recipe(config.precision)
    check_run_dir(config.run_dir)
    preflight.check_settings(config)
    config = as_begun(config)
    for name in config.trackers:
        TRACKERS.find(name, "trackers").check()
    reserve_memory()
    mesh = global_mesh(config.mesh_shape, group.hosts)
    if config.compile_cache:
        keep_compiles()
    with compile_limit(config.timeout.compile):
        agree_on_cache(mesh)
    config = fitting.assumed(config, mesh.shape)
    Layout(mesh, config.rules).check_batch(config.batch_size, config.accumulate)
    check_recipe(config.lora, recipe)
    check_offload(config.optimizer, recipe)  # It computes, so it comes after the mesh.
    preflight.check_memory(config, recipe, mesh)
    with group.leader_first():  # It downloads what the others then only read.
        check_origin(config)
    inputs = Inputs(config, begun := begun_or_inherited(config), mesh.shape)
    preflight.check_data(inputs.data.identity())
    inputs, program = settle(inputs, begun, mesh)
    config, data = program.config, inputs.data
    links = check_links(mesh, config.timeout.step)  # JAX now takes the memory that the check had.
    text = program.task.text_format(data)
    sample = sampler(program, text) if config.eval.prompt else None
    if not (config.run_dir and Path(config.run_dir).expanduser().exists()):
        program.lower_step()  # A step that cannot be traced leaves no folder. JAX keeps the trace.

    with claim(config.run_dir) as folder:
        preflight.check_shared(folder.path, config.timeout.peer)
        guard = Guard(folder.path, config, data)
        starter = Starter(folder, inputs, text, guard, program, links)
        while True:  # once, and again after each recovery
            if not (start := starter()):
                return folder.path
            if starter.program is not program:
                program = starter.program
                sample = sample and sampler(program, text)
            config, progress = program.config, start.progress
            guard.follow(program, progress.step, start.base, starter.beginning)
            recorder = Recorder(folder.path, program, progress.step)
            writer = CheckpointWriter(
                folder.path, program, manifest_of(config, data, start.base), config.checkpoint
            )
            with contextlib.ExitStack() as stack:
                stack.callback(recorder.finish)
                watchdog = stack.enter_context(watched())
                parts = (data, recorder, writer, guard, watchdog, sample)
                loop = Loop(program, start.step, *parts, progress, start.scores)
                if _supervise(loop, start, folder, advise):
                    break
        if advise:
            _say_farewell(folder.path, loop, chats=bool(text and text.chat))
        return folder.path


def _say_farewell(run: Path, loop: Loop, *, chats: bool) -> None:
    quoted, scores, last = shlex.quote(str(run)), loop.scores, loop.progress.step
    if last != loop.program.config.steps:
        patience = loop.program.config.eval.patience
        say(f"ended at step {last}, since eval.patience={patience} ran out with no new best.")
    say(f"finished. To see it: fp8train report {quoted}, or tensorboard --logdir {quoted}")
    if (best := scores.best(list_checkpoints(run))) and best != last:
        quoted += " --step best"
        say(
            f"The best val_loss was {scores[best]:.4f}, at step {best}; the last is "
            f"{scores[last]:.4f}. To keep that model: fp8train export {quoted} --out DIR"
        )
    if chats:
        say(f"To talk to it: fp8train generate {quoted} --chat --prompt Hello")


def _supervise(loop: Loop, start: Start, folder: RunFolder, advise: bool) -> bool:
    """Run the loop, close what it writes to on every way out, and record how it ended.

    False if the guard has rolled the run back.
    """
    with stop_when_safe() as stop_requests:
        vote = StopVote(loop.program.layout, stop_requests)
        try:
            with contextlib.closing(loop.recorder), contextlib.closing(loop.checkpoints):
                try:
                    loop.run(start.state, vote, saved=start.saved)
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
        finally:
            if not (loop.progress.step or start.saved):  # With no step taken, it binds no setting.
                discard_after(folder.path, -1)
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
    """Write the summary. No process goes on, and so ends the others, until process 0 has."""
    current_group().decide(lambda: folder.write_summary(_summary(loop, folder, status)))


def _summary(loop: Loop, folder: RunFolder, status: str) -> dict[str, Any]:
    program, progress = loop.program, loop.progress
    return {
        "format_version": FORMAT_VERSION,
        "status": status,
        "step": progress.step,
        "parameters": describe.parameter_count(program),
        "trainable_parameters": describe.trainable_count(program),
        "tokens": progress.tokens(program.config.seq_len),
        "skipped_steps": progress.skipped,
        **totals(folder.path),
        "best_step": (best := loop.scores.best(list_checkpoints(folder.path))),
        "best_val_loss": best and loop.scores[best],
        "step_compilations": program.step_traces,
        **describe.environment(program),
    }
