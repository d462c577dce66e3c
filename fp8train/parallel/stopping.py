"""Ending a run early: at an agreed step after a signal, or at once if it is stuck."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from fp8train.parallel.cluster.group import Ending, current_group
from fp8train.parallel.cluster.watchdog import Watchdog
from fp8train.parallel.layout import Layout
from fp8train.parallel.placement import put
from fp8train.parallel.signals import Stopped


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
        return self._requests[0].exit_code - 128 if self._requests else 0


@contextlib.contextmanager
def time_limit(what: str, seconds: float, fix: str) -> Iterator[Callable[[], None]]:
    """End the run if the block takes longer. It gets a function that starts the time again."""

    def expired(what: str, seconds: float) -> None:
        message = f"error: {what} took over {seconds:g} seconds. The stacks are above. {fix}."
        current_group().abandon(Ending(1, message, stacks=True))

    with Watchdog(expired) as watchdog:
        watchdog.expect(what, seconds)
        yield lambda: watchdog.expect(what, seconds)


def compile_limit(seconds: float) -> contextlib.AbstractContextManager[object]:
    fix = "If it is only slow, raise timeout.compile; if it hangs, try compile_cache=false"
    return time_limit("compiling", seconds, fix)


@contextlib.contextmanager
def watched() -> Iterator[Watchdog]:
    """Give a watchdog that ends the run on a hang, and end it too if any thread fails to write.

    TensorBoard's thread dies of a full disk, and the loop would then wait for it for ever.
    """
    group, usual = current_group(), threading.excepthook

    def expired(what: str, seconds: float) -> None:
        message = (
            f"error: the watchdog ended the run: {what} hung for {seconds:g} seconds. The stacks "
            "are above. Start again to resume; if it is only slow, raise timeout.step or .other."
        )
        group.abandon(Ending(1, message, stacks=True))

    def thread_failed(failure: threading.ExceptHookArgs) -> None:
        if not isinstance(failure.exc_value, OSError):
            usual(failure)
        elif failure.exc_value.errno:  # With none, its queue was closed as Python exits.
            group.abandon(Ending(1, f"error: could not write the logs: {failure.exc_value}."))

    threading.excepthook, afterwards = thread_failed, usual
    try:
        with Watchdog(expired) as watchdog:
            yield watchdog
    except OSError:
        afterwards = thread_failed  # A writer that could not close leaves its thread running.
        raise
    finally:
        threading.excepthook = afterwards
