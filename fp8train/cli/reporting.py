"""How a command speaks on standard error: notices, and one message for each failure."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path

from fp8train.errors import Failure, first_line
from fp8train.training.signals import Stopped


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up each time: the progress bar swaps it while it is shown.
        print(f"note: {record.getMessage()}", file=sys.stderr, flush=True)


def show_notices() -> None:
    logger = logging.getLogger("fp8train")
    logger.handlers, logger.propagate = [_Notices()], False
    # With the cuda extra but no NVIDIA driver, JAX prints a traceback and goes on with the CPU.
    if not any(Path(driver).exists() for driver in ("/dev/nvidiactl", "/dev/dxg")):
        logging.getLogger("jax._src.xla_bridge").addFilter(
            lambda record: "xla_cuda" not in record.getMessage()
        )


def guarded(command: Callable[[], int]) -> int:
    """The exit code of `command`. Only a bug of ours gets a traceback."""
    try:
        return command()
    except Stopped as stop:
        print(f"stopped by {stop}", file=sys.stderr)
        return stop.exit_code
    except Failure as failure:
        return _fail(str(failure), failure.exit_code)
    except OSError as error:
        return _fail(f"{error}.", 1)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _fail(
            f"out of memory: {first_line(error)}. Raise accumulate, set model.remat=full, lower "
            "batch_size or seq_len, or use more devices. `fp8train verify` shows the peak.",
            1,
        )


def _fail(message: str, code: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return code
