"""SIGINT and SIGTERM: at once where nothing can be lost, and after a checkpoint where it can."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any


class Stopped(KeyboardInterrupt):
    """The process was told to stop."""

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
    """Inside, either signal raises `Stopped`."""

    def handler(number: int, frame: Any) -> None:
        raise Stopped(number)

    return _handling(handler)


@contextlib.contextmanager
def stop_when_safe() -> Iterator[list[Stopped]]:
    """Inside, signals only gather in the list. Repeats are harmless: launchers forward them."""
    requests: list[Stopped] = []
    with _handling(lambda number, frame: requests.append(Stopped(number))):
        yield requests
