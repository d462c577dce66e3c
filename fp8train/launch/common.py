"""Holds what the launchers share: their common options, and how they start a process."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

PORT = 29500
WORKSPACE = "/workspace"  # the image's working folder, which holds runs/ and data/
NEEDS_GPUS = {"FP8TRAIN_REQUIRE_GPU": "1"}  # Then finding none is an error.
SECRETS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
KEY_FILES = "/run/secrets/fp8train"  # where a container finds the files that hold keys

_started: list[subprocess.Popen[bytes]] = []
_received: list[int] = []


class LaunchParser(argparse.ArgumentParser):
    def __init__(self, program: str, description: str | None) -> None:
        super().__init__(
            prog=program,
            usage="%(prog)s [OPTION ...] [KEY=VALUE ...]",
            description=description,
            epilog="Every other argument goes to `fp8train train` as it is.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("--dry-run", action="store_true", help="print it, and start nothing")
        self.add_argument(
            "--env",
            action="append",
            default=[],
            type=variable,
            metavar="NAME=VALUE",
            help="set a variable for the trainer, such as NCCL_DEBUG=INFO; repeatable",
        )

    def read(self, arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
        """Split the arguments into our options and the trainer's arguments."""
        options, rest = self.parse_known_args(arguments)
        options.env = dict(options.env)
        return options, [argument for argument in rest if argument != "--"]


def count(text: str, most: int = 10_000) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to {most:,}")
    return int(text)


def variable(text: str) -> tuple[str, str]:
    if not re.match(r"[A-Za-z_][A-Za-z0-9_]*=", text):
        raise argparse.ArgumentTypeError(f"{text} is not NAME=VALUE")
    name, _, value = text.partition("=")
    if name in SECRETS:
        raise argparse.ArgumentTypeError(
            f"{name} would show in the job's description. Export it, or on Kubernetes use --secret"
        )
    return name, value


def place(coordinator: str, processes: int, index: int) -> dict[str, str]:
    """Return the variables that tell a process its place in the job."""
    return {
        "FP8TRAIN_COORDINATOR": coordinator,
        "FP8TRAIN_NUM_PROCESSES": str(processes),
        "FP8TRAIN_PROCESS_ID": str(index),
    }


def require(program: str, advice: str = "Install it") -> None:
    if not shutil.which(program):
        sys.exit(f"error: {program} is not on the PATH. {advice}, or pass --dry-run.")


def show(command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
    """Print a line that a shell would run as this command."""
    settings = [f"{name}={shlex.quote(value)}" for name, value in (environment or {}).items()]
    print(*settings, shlex.join(command))


def start(
    command: Sequence[str], environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Start a process. SIGINT and SIGTERM are passed on to it, even those that came before."""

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
    """Wait for a process, and return its exit code as a shell would."""
    code = process.wait()
    return code if code >= 0 else 128 - code
