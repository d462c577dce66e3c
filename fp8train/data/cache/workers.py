"""Runs a function on worker processes, which stop when the command does."""

import contextlib
import multiprocessing.connection
import os
import pickle
import signal
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from fp8train.children import child, line_to_parent
from fp8train.errors import Failure


def run_in_workers(
    work: Callable[..., Iterator[Any]], calls: Iterable[tuple[Any, ...]], workers: int
) -> Generator[tuple[int, Any]]:
    """Call the generator `work` with each tuple of arguments, on so many processes.

    Yields each call's index with each of its reports, and at its end with None.
    With one worker, this process does the work. The first error ends all of it.
    """
    pending = enumerate(calls)
    if workers == 1:
        for index, arguments in pending:
            yield from ((index, report) for report in work(*arguments))
            yield index, None
        return
    with contextlib.ExitStack() as stack:
        # One thread each: there would otherwise be as many as there are cores, in every worker.
        alone = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        started = (child(serve, alone) for _ in range(workers))
        processes = dict(map(stack.enter_context, started))
        busy: dict[Any, int] = {}

        def assign(line: Connection) -> None:
            if following := next(pending, None):
                busy[line] = following[0]
                line.send(following[1])

        shared = pickle.dumps(work)
        try:
            for line in processes:
                line.send_bytes(shared)
            for line in processes:
                assign(line)
            while busy:
                for line in multiprocessing.connection.wait(list(busy)):  # type: ignore[assignment]
                    if isinstance(report := line.recv(), Exception):
                        raise report
                    yield busy[line], report
                    if report is None:
                        del busy[line]
                        assign(line)
        except (EOFError, BrokenPipeError, ConnectionResetError):
            code = processes[line].wait()
            how = f"exited with code {code}"
            if code < 0:
                how = f"was killed by {signal.Signals(-code).name}"
            raise Failure(
                f"a worker that tokenizes {how}. What is done is kept, so run the command again. "
                "If memory ran out, lower data.workers."
            ) from None


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def serve() -> None:
    """Be a worker: take the function from the parent, and then the arguments of each call."""
    import tokenizers

    line = line_to_parent()
    if hasattr(tokenizers, "set_max_threads"):  # from version 1.0 on
        tokenizers.set_max_threads(1)
    with contextlib.suppress(EOFError, OSError):  # The command has ended.
        try:
            work = line.recv()
            while True:
                for report in work(*line.recv()):
                    line.send(report)
                line.send(None)
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            line.send(error)
