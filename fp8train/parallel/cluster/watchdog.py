"""A thread that acts when something takes too long. Needs no JAX."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

TICK = 0.25  # seconds


def ticks(until: threading.Event) -> Iterator[float]:
    """Yield the seconds that passed in each tick. Time suspended or asleep does not count."""
    last = time.monotonic()
    while not until.wait(TICK):
        now = time.monotonic()
        yield min(now - last, 4 * TICK)
        last = now


class Watchdog(contextlib.AbstractContextManager["Watchdog"]):
    """Calls `expired(what, seconds)`, on a thread of its own, if a task outlasts its time."""

    def __init__(self, expired: Callable[[str, float], object]) -> None:
        self._expired = expired
        self._task: tuple[str, float] | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def expect(self, what: str, seconds: float) -> None:
        """Start timing the task `what`, which may take `seconds`, in place of the one before."""
        self._task = (what, seconds)

    def __exit__(self, *error: Any) -> None:
        self._closed.set()

    def _watch(self) -> None:
        timed, spent = None, 0.0
        for seconds in ticks(until=self._closed):
            if (task := self._task) is not timed:  # Each `expect` makes a new tuple.
                timed, spent = task, 0.0
            if timed and spent >= timed[1]:
                self._expired(*timed)
                return
            spent += seconds
