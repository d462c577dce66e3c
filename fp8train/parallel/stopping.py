"""Ends a run early: at an agreed step after a signal, or at once if it is stuck."""

import contextlib
import faulthandler
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from fp8train.errors import Failure, warn
from fp8train.parallel.cluster.group import Ending, current_group
from fp8train.parallel.cluster.watchdog import Watchdog
from fp8train.parallel.layout import Layout
from fp8train.parallel.placement import put
from fp8train.parallel.signals import Stopped, in_command


class StopVote:
    """Lets all processes agree on the step at which to stop, after any of them gets a signal.

    One number from each device is reduced between two steps. The host need not wait for it.
    """

    def __init__(self, layout: Layout, requests: list[Stopped]) -> None:
        self._requests, self._alone = requests, current_group().count == 1
        mesh = layout.mesh
        spread = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._ballot = lambda number: put(np.full(mesh.size, number, np.int32), spread)
        self._go_on = self._ballot(0)
        self._count = layout.jit(jnp.max, out_shardings=layout.replicated)
        self.cast()  # It compiles now, and not in a step's time.

    def cast(self) -> None:
        """Start a vote.

        Call it before dispatching a step, so that the vote does not queue behind that step.
        """
        if not self._alone:
            self._votes = self._count(self._ballot(self._own) if self._own else self._go_on)

    def result(self) -> Stopped | None:
        number = self._own if self._alone else int(self._votes)
        return Stopped(number) if number else None

    def ask_now(self) -> Stopped | None:
        self.cast()
        return self.result()

    @property
    def _own(self) -> int:
        return self._requests[0].number if self._requests else 0


class Deadline(Watchdog):
    """A watchdog that ends the run. `message` says why, from `{what}` and its `{seconds}`.

    A command exits at once, whatever it is stuck in. A call from Python must not exit: it gives a
    notice, and raises `Failure` as soon as it moves again.
    """

    def __init__(self, message: str) -> None:
        self.exits = in_command.get() or current_group().count > 1
        self._failures: list[Failure] = []
        super().__init__(lambda what, s: self.end(message.format(what=what, seconds=s), True))

    def end(self, message: str, stacks: bool = False) -> None:
        """End the run, from any thread. With `stacks`, show where each thread stands."""
        if self.exits:
            current_group().abandon(Ending(1, f"error: {message}", stacks))
        if stacks:
            faulthandler.dump_traceback(2)
        warn(message)
        self._failures.append(Failure(message))

    def expect(self, what: str, seconds: float) -> None:
        super().expect(what, seconds)
        if self._failures:
            raise self._failures.pop()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._failures and not any(error):
            raise self._failures.pop()


@contextlib.contextmanager
def time_limit(what: str, seconds: float, fix: str) -> Iterator[Callable[[], None]]:
    """End the run if the block takes longer. It gets a function that starts the time again."""
    message = "{what} took over {seconds:g} seconds. The stacks are above. " + f"{fix}."
    with Deadline(message) as deadline:
        deadline.expect(what, seconds)
        yield lambda: deadline.expect(what, seconds)


def compile_limit(seconds: float) -> contextlib.AbstractContextManager[object]:
    fix = "If it is only slow, raise timeout.compile; if it hangs, try compile_cache=false"
    return time_limit("compiling", seconds, fix)


@contextlib.contextmanager
def watched() -> Iterator[Watchdog]:
    """Give a watchdog that ends the run on a hang, and also if TensorBoard's thread cannot write.

    That thread dies of a full disk, and the loop would then wait for it for ever.
    """
    deadline = Deadline(
        "the watchdog ended the run: {what} hung for {seconds:g} seconds. The stacks are above. "
        "Start again to resume; if it is only slow, raise timeout.step or .other."
    )

    def thread_failed(failure: threading.ExceptHookArgs) -> None:
        is_writer = type(failure.thread).__module__.startswith("tensorboardX")
        if not (is_writer and isinstance(failure.exc_value, OSError)):
            usual(failure)
        elif failure.exc_value.errno:  # With none, its queue was closed as Python exits.
            deadline.end(f"could not write the logs: {failure.exc_value}.")

    usual = afterwards = threading.excepthook
    threading.excepthook = thread_failed
    try:
        with deadline:
            yield deadline
    except OSError:  # A writer that could not close leaves its thread running.
        afterwards = thread_failed if deadline.exits else usual
        raise
    finally:
        threading.excepthook = afterwards
