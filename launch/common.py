"""What the launchers share. They need only Python 3.9's standard library, as on a login node."""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence

PORT = 29500
WORKSPACE = "/workspace"  # the image's working folder, which holds runs/ and data/

_started: list[subprocess.Popen[bytes]] = []
_received: list[int] = []


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(
            usage="%(prog)s [OPTION ...] [KEY=VALUE ...]",
            description=description,
            epilog="Every other argument goes to `fp8train train` as it is.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("--dry-run", action="store_true", help="print it, and start nothing")

    def read(self) -> tuple[argparse.Namespace, list[str]]:
        """Our options, and the trainer's arguments."""
        options, rest = self.parse_known_args()
        return options, [argument for argument in rest if argument != "--"]


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)


def place(coordinator: str, processes: int, index: int) -> dict[str, str]:
    return {
        "FP8TRAIN_COORDINATOR": coordinator,
        "FP8TRAIN_NUM_PROCESSES": str(processes),
        "FP8TRAIN_PROCESS_ID": str(index),
    }


def show(command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
    """Print a line that a shell would run as this command."""
    settings = [f"{name}={shlex.quote(value)}" for name, value in (environment or {}).items()]
    print(*settings, shlex.join(command))


def start(
    command: Sequence[str], environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """SIGINT and SIGTERM go on to every process that was started so, even one that starts late."""

    def forward(number: int, frame: object) -> None:
        _received.append(number)
        for process in _started:
            process.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward)
    _started.append(subprocess.Popen(command, env={**os.environ, **(environment or {})}))
    if _received:
        _started[-1].send_signal(_received[0])
    return _started[-1]


def exit_code(process: subprocess.Popen[bytes]) -> int:
    """As a shell reports it."""
    code = process.wait()
    return code if code >= 0 else 128 - code
