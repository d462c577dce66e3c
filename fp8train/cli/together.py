"""Runs a command as one of several processes, which all end with the same message and code."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from fp8train.cli.reporting import explain, show_bug
from fp8train.config.schema import Timeouts
from fp8train.errors import first_line
from fp8train.parallel.cluster.group import Ending, Group, belong_to
from fp8train.parallel.cluster.joining import join, take_own_gpus
from fp8train.parallel.cluster.place import Place

_TRANSPORT = re.compile(r"Gloo|NCCL|CoordinationService|DEADLINE_EXCEEDED|UNAVAILABLE")


@contextlib.contextmanager
def together(place: Place, timeout: Timeouts) -> Iterator[None]:
    peers = join(place, timeout)
    try:
        peers.introduce()
        take_own_gpus(peers)
        with contextlib.nullcontext() if peers.leads else _quiet(peers):
            yield
        peers.close()
    except BaseException as error:
        if ending := explain(error):
            peers.abandon(ending)
        if _TRANSPORT.search(str(error)):
            peers.blame(first_line(error))
        show_bug(error)
        peers.abandon(Ending(1, f"error: {type(error).__name__}: {first_line(error)}."))
    belong_to(Group())


@contextlib.contextmanager
def _quiet(group: Group) -> Iterator[None]:
    """Silence a process other than the first, since all would print the same lines."""
    print(f"{group.name(group.index)} has joined {group.name(0)}, which logs.", file=sys.stderr)
    logging.getLogger("fp8train").setLevel(logging.ERROR)
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        yield
