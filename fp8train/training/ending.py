"""Runs the loop to its end, whichever that is, and records it in the summary."""

import contextlib
import math
import shlex
from pathlib import Path
from typing import Any

from fp8train.errors import Diverged
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.signals import Stopped, stop_when_safe
from fp8train.parallel.stopping import StopVote
from fp8train.runs.checkpoint.manifest import FORMAT_VERSION
from fp8train.runs.checkpoint.store import agreed_checkpoints, discard_after, list_checkpoints
from fp8train.runs.folder import RunFolder
from fp8train.tracking.console import say
from fp8train.training import describe
from fp8train.training.guard.policy import Alarm
from fp8train.training.loop import Loop
from fp8train.training.recorder import totals
from fp8train.training.start import Start


def say_farewell(run: Path, loop: Loop, *, chats: bool) -> None:
    """Say how the run ended, and which commands may come next."""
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


def supervise(loop: Loop, start: Start, folder: RunFolder, advise: bool) -> bool:
    """Run the loop, close what it writes to on every way out, and record how it ended.

    Return False if the guard has rolled the run back.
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
    """Write the summary, and mirror it. No process goes on, and so ends the others, before that."""
    current_group().decide(lambda: folder.write_summary(_summary(loop, folder, status)))
    if (mirror := loop.checkpoints.mirror).url:
        loop.watchdog.expect("the mirror", math.inf)  # It has a limit of its own.
        mirror.settle()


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
