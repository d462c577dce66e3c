#!/usr/bin/env python3
"""Train with several processes on this machine, which split its GPUs or its virtual devices.

example: python launch/local.py --processes 2 mesh=4x2 precision=fp8
"""

from __future__ import annotations

import socket
import subprocess
import sys
import time
from pathlib import Path

from common import Parser, count, exit_code, place, show, start

TRAIN = Path(__file__).resolve().parents[1] / "train.py"
GRACE_SECONDS = 10


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("-n", "--processes", type=count, default=2, metavar="N", help="default: 2")
    options, overrides = parser.read()
    command = [sys.executable, str(TRAIN), *overrides]
    coordinator = f"127.0.0.1:{free_port()}"
    places = [place(coordinator, options.processes, n) for n in range(options.processes)]
    if options.dry_run:
        for variables in places:
            show(command, variables)
        return 0

    processes = [start(command, variables) for variables in places]
    if exit_code(processes[0]):  # The others follow by themselves, unless they never met it.
        end(processes)
    return next(filter(None, map(exit_code, processes)), 0)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def end(processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()


if __name__ == "__main__":
    sys.exit(main())
