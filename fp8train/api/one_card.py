"""Keeps each process to compiling kernels for one kind of GPU.

Mosaic assembles every kernel for the card of the first one in its process. A second card's would
fail to compile, and so would those of a run that follows. So a compile for another gets a child.
"""

import functools
import os
import shutil
import subprocess
from collections.abc import Callable
from typing import TypeVar

import cloudpickle

from fp8train import children
from fp8train.api.calls import in_command
from fp8train.config.hardware import Hardware
from fp8train.errors import Failure

T = TypeVar("T")

_claimed: list[str] = []  # the compute capability of this process's kernels, once it has one


def claim(card: Hardware) -> bool:
    """Return whether this process may compile for `card`. If so, it will for no other."""
    if float(card.compute_capability) < 9:  # It runs no kernel of Mosaic's.
        return True
    if not _claimed:
        may_train = not in_command.get() and os.environ.get("JAX_PLATFORMS") != "cpu"
        own = _local_capability() if may_train else None
        _claimed.append(own or card.compute_capability)
    return _claimed == [card.compute_capability]


def _local_capability() -> str | None:
    """Ask the driver, since JAX would take the card's memory to answer."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    return None if done.returncode else done.stdout.partition("\n")[0].strip()


def in_a_child(function: Callable[..., T], *arguments: object, **options: object) -> T:
    """Call a function in a new process that keeps off the GPUs. It may claim any card."""
    with children.child(_serve, {"JAX_PLATFORMS": "cpu"}) as (line, _):
        line.send_bytes(cloudpickle.dumps(functools.partial(function, *arguments, **options)))
        try:
            result, error = cloudpickle.loads(line.recv_bytes())
        except EOFError:
            raise Failure("the process that compiles for that card has crashed.") from None
    if error:
        raise error
    return result


def _serve() -> None:
    line = children.line_to_parent()
    answer: tuple[object, Exception | None]
    try:
        answer = cloudpickle.loads(line.recv_bytes())(), None
    except Exception as error:
        answer = None, error
    line.send_bytes(cloudpickle.dumps(answer))
