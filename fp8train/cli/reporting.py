"""Prints a command's notices, and one message for each failure, on standard error."""

import errno
import logging
import sys
import traceback
from collections.abc import Callable

from fp8train.api.calls import Notices, is_news
from fp8train.errors import Failure, first_line, for_the_terminal
from fp8train.parallel.cluster.group import Ending, announce
from fp8train.parallel.signals import Stopped


def show_notices() -> None:
    """Print the package's notices on standard error from now on."""
    logger = logging.getLogger("fp8train")
    logger.handlers, logger.propagate = [Notices()], False
    logging.getLogger("jax._src.xla_bridge").addFilter(is_news)


def show_bug(error: BaseException) -> None:
    print(for_the_terminal("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def guarded(command: Callable[[], int]) -> int:
    """Run `command`, and return its exit code. Only a bug of ours gets a traceback."""
    try:
        return command()
    except (Stopped, Exception) as error:
        if not (ending := explain(error)):
            sys.excepthook = lambda _, bug, __: show_bug(bug)
            raise
        announce(ending)
        return ending.code


def explain(error: BaseException) -> Ending | None:
    """Return the message and the exit code for `error`, or None if it is a bug."""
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
