"""Handles SIGINT and SIGTERM: at once if nothing can be lost, and else after a checkpoint."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any


class Stopped(KeyboardInterrupt):
    """The exception that stands for a SIGINT or a SIGTERM, with its exit code."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


@contextlib.contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    earlier = {n: signal.signal(n, handler) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)


def stop_at_once() -> contextlib.AbstractContextManager[None]:
    """Return a context in which SIGINT or SIGTERM raises `Stopped`."""

    def handler(number: int, frame: Any) -> None:
        raise Stopped(number)

    return _handling(handler)


@contextlib.contextmanager
def stop_when_safe() -> Iterator[list[Stopped]]:
    """Collect SIGINT and SIGTERM in the yielded list, instead of stopping.

    Repeats are harmless: launchers forward them.
    """
    requests: list[Stopped] = []
    with _handling(lambda number, frame: requests.append(Stopped(number))):
        yield requests
