"""Shows a call's notices, and leaves the program that made the call as it was."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from fp8train.errors import for_the_terminal
from fp8train.parallel.signals import in_command

PathLike = str | os.PathLike[str]

_MEMORY_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def folder_name(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


class Notices(logging.Handler):
    """Prints each notice on standard error. One that is marked `once` is not repeated."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if getattr(record, "once", False):
            if text in self._shown:
                return
            self._shown.add(text)
        # `sys.stderr` is looked up each time: the progress bar swaps it while it is shown.
        print(f"note: {for_the_terminal(text)}", file=sys.stderr, flush=True)


def is_news(record: logging.LogRecord) -> bool:
    """Filter out the traceback that JAX logs with the cuda extra and no driver. It goes on."""
    has_driver = any(Path(driver).exists() for driver in ("/dev/nvidiactl", "/dev/dxg"))
    return has_driver or "xla_cuda" not in record.getMessage()


@contextlib.contextmanager
def python_call() -> Iterator[None]:
    """Wrap a function of the API. A command owns its process, so there this does nothing."""
    if in_command.get():
        yield
        return
    from fp8train.parallel.devices import sharing_jax

    with sharing_jax(), contextlib.ExitStack() as undo:
        ours, root = logging.getLogger("fp8train"), logging.getLogger()
        if not ours.hasHandlers():  # Otherwise the caller has said where notices go.
            undo.callback(setattr, ours, "propagate", ours.propagate)
            undo.callback(ours.removeHandler, handler := Notices())
            ours.handlers, ours.propagate = [handler], False
        if not root.handlers and logging.lastResort:  # Orbax's logger would call `basicConfig`.
            undo.callback(root.removeHandler, logging.lastResort)
            root.addHandler(logging.lastResort)
        for logger in map(logging.getLogger, ("absl", "jax._src.xla_bridge")):
            undo.callback(setattr, logger, "filters", list(logger.filters))
            logger.addFilter(is_news)
        if _MEMORY_SHARE not in os.environ:  # A later `plan` would take ours for the user's.
            undo.callback(os.environ.pop, _MEMORY_SHARE, None)
        yield
