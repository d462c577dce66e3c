"""Limits the time and memory that a chat template may take.

A template has too many ways to loop or to grow for a sandbox to list. So the system keeps count.
"""

import contextlib
import os
import resource
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

# Each limit is a base, and an allowance for each byte of the conversation.
SECONDS = (3.0, 2e-5)
MEMORY = (2**28, 64)
CHARACTERS = (2**20, 32)


class Exceeded(Exception):
    """A template has gone past a limit. Unlike its other faults, that is not worth another try."""


def allowed(limit: tuple[float, float], size: int) -> float:
    return limit[0] + limit[1] * size


@contextlib.contextmanager
def bounded(size: int) -> Iterator[None]:
    """Raise `Exceeded` if the block takes more than a conversation of `size` bytes may."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    timed = threading.current_thread() is threading.main_thread()  # No other gets signals.
    handler = signal.signal(signal.SIGVTALRM, _expired) if timed else None
    try:
        with contextlib.suppress(OSError, ValueError):  # Only Linux has and enforces these.
            most = _mapped_bytes() + int(allowed(MEMORY, size))
            if before[0] == resource.RLIM_INFINITY or most < before[0]:
                resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
        if timed:
            signal.setitimer(signal.ITIMER_VIRTUAL, allowed(SECONDS, size))
        yield
    except MemoryError:
        raise Exceeded(
            f"the chat template takes over {allowed(MEMORY, size) / 2**20:,.0f} MiB of memory"
        ) from None
    finally:
        if timed:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, handler or signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _expired(*_: Any) -> NoReturn:
    # Jinja may catch one error, as where it tries to fold a constant.
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    raise Exceeded(f"the chat template runs for over {SECONDS[0]:g} seconds")


def _mapped_bytes() -> int:
    descriptor = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return int(os.read(descriptor, 64).split()[0]) * resource.getpagesize()
    finally:
        os.close(descriptor)
