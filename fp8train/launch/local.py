"""Train with several processes on this machine, which split its GPUs or its virtual devices.

example: fp8train launch local --processes 2 mesh=4x2 precision=fp8
"""

from __future__ import annotations

import functools
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from fp8train.launch.common import LaunchParser, count, exit_code, place, show, start

TRAIN = ("-m", "fp8train", "train")
GRACE_SECONDS = 10


def main(program: str, arguments: list[str], train: Sequence[str] = TRAIN) -> int:
    """Start the processes, and wait for them. `train` holds Python's own arguments."""
    parser = LaunchParser(program, __doc__)
    processes = functools.partial(count, most=128)
    parser.add_argument(
        "-n", "--processes", type=processes, default=2, metavar="N", help="default: 2"
    )
    options, overrides = parser.read(arguments)
    command = [sys.executable, *train, *overrides]
    with socket.create_server(("127.0.0.1", 0)) as probe:  # The system picks a free port.
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    places = [
        options.env | place(coordinator, options.processes, n) for n in range(options.processes)
    ]
    if options.dry_run:
        for variables in places:
            show(command, variables)
        return 0

    started = [start(command, variables) for variables in places]
    if exit_code(started[0]):  # The others follow by themselves, unless they never met it.
        deadline = time.monotonic() + GRACE_SECONDS
        for process in started:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
    return next(filter(None, map(exit_code, started)), 0)
