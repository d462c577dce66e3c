"""Real processes of one run, on loopback, for the soaks and the tests of faults.

They fork from a server that has already imported JAX, which saves each a few seconds.
"""

import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fp8train.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["fp8train.training.run", "fp8train.cli.together", __name__])


class Process:
    """Calls `target(arguments)`, with its output in `log`."""

    def __init__(
        self, target: Callable[..., Any], arguments: list[str], variables: dict[str, str], log: Path
    ) -> None:
        self._log = log
        log.write_text("")
        task = (target, arguments, os.environ | variables, log)
        self._process = _CONTEXT.Process(target=_enter, args=task)
        self._process.start()
        assert self._process.pid
        self.pid = self._process.pid

    @property
    def output(self) -> str:
        return self._log.read_text()

    def signal(self, number: int) -> None:
        if self._process.is_alive():
            os.kill(self.pid, number)

    def wait(self, seconds: float | None = 600) -> int | None:
        """Its exit code, which is negative if a signal ended it; or None, if it still runs."""
        self._process.join(seconds)
        return self._process.exitcode

    def wait_until(self, happened: Callable[[], object], every: float = 0.02) -> None:
        deadline = time.monotonic() + 600
        while not happened():
            if not self._process.is_alive() or time.monotonic() > deadline:
                raise RuntimeError(f"it did not happen:\n{self.output}")
            time.sleep(every)


def start(
    arguments: Sequence[object],
    logs: Path,
    count: int = 1,
    *,
    target: Callable[..., Any] = main,
    only: Sequence[int] | None = None,
    port: int | None = None,
) -> list[Process]:
    """`fp8train ARGUMENTS`, as `count` processes, or `only` some of them."""
    coordinator = f"127.0.0.1:{port or free_port()}"
    shared = {"FP8TRAIN_COORDINATOR": coordinator, "FP8TRAIN_NUM_PROCESSES": str(count)}
    return [
        Process(
            target,
            list(map(str, arguments)),
            shared | {"FP8TRAIN_PROCESS_ID": str(index)},
            logs / f"{time.time_ns()}-{index}.log",
        )
        for index in only or range(count)
    ]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def logged_steps(run: Path) -> int:
    """Under log.every=1."""
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def _enter(
    target: Callable[..., Any], arguments: list[str], environment: dict[str, str], log: Path
) -> None:
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    target(arguments)
