"""How a command speaks on standard error: notices, and one message for each failure."""

import errno
import logging
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from fp8train.errors import Failure, first_line, for_the_terminal
from fp8train.parallel.cluster.group import Ending, announce
from fp8train.parallel.signals import Stopped


class _Notices(logging.Handler):
    """A record that is marked `once` is shown once, however many programs a command builds."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "once", False):
            if record.getMessage() in self._shown:
                return
            self._shown.add(record.getMessage())
        # `sys.stderr` is looked up each time: the progress bar swaps it while it is shown.
        print(f"note: {for_the_terminal(record.getMessage())}", file=sys.stderr, flush=True)


def show_notices() -> None:
    logger = logging.getLogger("fp8train")
    logger.handlers, logger.propagate = [_Notices()], False
    # With the cuda extra but no NVIDIA driver, JAX prints a traceback and goes on with the CPU.
    if not any(Path(driver).exists() for driver in ("/dev/nvidiactl", "/dev/dxg")):
        logging.getLogger("jax._src.xla_bridge").addFilter(
            lambda record: "xla_cuda" not in record.getMessage()
        )


def show_bug(error: BaseException) -> None:
    print(for_the_terminal("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def guarded(command: Callable[[], int]) -> int:
    """The exit code of `command`. Only a bug of ours gets a traceback."""
    try:
        return command()
    except (Stopped, Exception) as error:
        if not (ending := explain(error)):
            sys.excepthook = lambda _, bug, __: show_bug(bug)
            raise
        announce(ending)
        return ending.code


def explain(error: BaseException) -> Ending | None:
    """What the user is told of `error`; or None, if it is a bug."""
    if isinstance(error, Stopped):
        return Ending(error.exit_code, f"stopped by {error}")
    if isinstance(error, Failure):
        return Ending(error.exit_code, f"error: {error}")
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = " Make room, and run the command again." * full
        return Ending(1, f"error: {error}.{advice}")
    exhausted = isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
    if exhausted or isinstance(error, MemoryError):
        return Ending(
            1,
            f"error: out of memory: {first_line(error)}. Raise accumulate, set model.remat=full, "
            "lower batch_size or seq_len, or use more devices. `fp8train verify` shows the peak. "
            "To generate or eval, lower --slots, --max-tokens or --seq-len.",
        )
    return None
