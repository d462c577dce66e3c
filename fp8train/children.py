"""Starts child processes that talk to this one over a connection, and end when it does."""

import contextlib
import multiprocessing.connection
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import IO, Any

# A new interpreter, since a fork of JAX's threads may hang, and `multiprocessing` would run the
# user's script again. Only the parent answers a signal.
_START = (
    "import signal; [signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGTERM)]; "
    "from {0.__module__} import {0.__name__}; {0.__name__}()"
)


@contextlib.contextmanager
def child(
    serve: Callable[[], None], variables: Mapping[str, str], output: IO[Any] | None = None
) -> Iterator[tuple[Connection, subprocess.Popen[bytes]]]:
    """Run the function `serve` in a new process, which is killed at the end of the block."""
    ours, theirs = multiprocessing.connection.Pipe()
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with ours, theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START.format(serve), str(theirs.fileno())],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            env={**os.environ, "PYTHONPATH": path, **variables},
        )
        theirs.close()
        with process:
            try:
                yield ours, process
            finally:
                process.kill()


def line_to_parent() -> Connection:
    """In a child, return its end of the connection, and arrange to exit with the parent."""

    def end_with_the_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_the_parent, daemon=True).start()
    return Connection(int(sys.argv[1]))
