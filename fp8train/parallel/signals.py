"""Handles SIGINT and SIGTERM: at once if nothing can be lost, and else after a checkpoint."""

import contextlib
import contextvars
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

in_command = contextvars.ContextVar("in_command", default=False)
"""Whether the process is a command's own, and not that of a program which calls the API."""


class Stopped(KeyboardInterrupt):
    """The exception that stands for a SIGINT or a SIGTERM, with its exit code."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number, self.exit_code = number, 128 + number


@contextlib.contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle both signals within the block, if this is the main thread: no other hears them."""
    hears = threading.current_thread() is threading.main_thread()
    # A handler that Python did not install could not be put back.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) is not None]
    earlier = {n: signal.signal(n, handler) for n in numbers if hears}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)


@contextlib.contextmanager
def stop_at_once() -> Iterator[None]:
    """Take the process over for a command. SIGINT or SIGTERM then raises `Stopped`."""

    def handler(number: int, frame: Any) -> None:
        raise Stopped(number)

    token = in_command.set(True)
    try:
        with _handling(handler):
            yield
    finally:
        in_command.reset(token)


@contextlib.contextmanager
def stop_when_safe() -> Iterator[list[Stopped]]:
    """Collect SIGINT and SIGTERM in the yielded list, instead of stopping.

    Repeats are harmless: launchers forward them.
    """
    requests: list[Stopped] = []
    with _handling(lambda number, frame: requests.append(Stopped(number))):
        yield requests
    if requests and not in_command.get():  # It came in the last step. The caller must stop too.
        raise requests[0]
