"""The interface to a run's processes, implemented for a single process. Needs no JAX."""

import contextlib
import faulthandler
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn, TypeVar

from fp8train.errors import for_the_terminal

T = TypeVar("T")


class Ending(NamedTuple):
    """The exit code and the message with which a run ends early."""

    code: int
    message: str
    stacks: bool = False  # whether each process prints its threads' stacks


class Group:
    """The processes of a run. This base class is a group of one.

    All processes make the same calls in the same order. Values travel as JSON.
    """

    index, count = 0, 1

    def __init__(self) -> None:
        self.hosts = [socket.gethostname()]  # by process

    @property
    def leads(self) -> bool:
        """Whether this is process 0.

        It alone writes to the run folder, except that each process saves its own shards.
        """
        return self.index == 0

    def name(self, index: int) -> str:
        return f"process {index} ({self.hosts[index]})"

    def gather(self, value: T, channel: str = "main") -> list[T]:
        """Return every process's `value`, waiting for as long as all of them live.

        A thread other than the main one needs a `channel` of its own.
        """
        return [value]

    def meet(self) -> None:
        """Wait until all processes have come here."""
        self.gather(None)

    def decide(self, action: Callable[[], T]) -> T:
        """Run `action` on process 0 alone, and return its result on every process."""
        return self.gather(action() if self.leads else None)[0]  # type: ignore[return-value]

    @contextlib.contextmanager
    def leader_first(self) -> Iterator[None]:
        """Run the block on process 0 first. The others enter once it has left."""
        if not self.leads:
            self.meet()
        yield
        if self.leads:
            self.meet()

    def abandon(self, ending: Ending) -> NoReturn:
        """Exit every process at once, from any thread, whatever the main thread is stuck in.

        A run of one process may be inside a user's program, so it must call this only on a hang.
        """
        announce(ending)
        os._exit(ending.code)


_current = Group()


def current_group() -> Group:
    """Return this run's processes. Like JAX's devices, they belong to the whole program."""
    return _current


def belong_to(group: Group) -> None:
    global _current
    _current = group


def announce(ending: Ending) -> None:
    """Print why the run ends, on standard error."""
    with contextlib.suppress(OSError, ValueError):  # The log may be on the disk that is full.
        if ending.stacks:
            faulthandler.dump_traceback(2)
        print(for_the_terminal(ending.message), file=sys.stderr, flush=True)
        sys.stdout.flush()
