"""What the processes of `test_peers.py` run: a group, and no model."""

import os
import sys
import time
from pathlib import Path

import jax

from fp8train.cli.together import together
from fp8train.config.schema import Timeouts
from fp8train.errors import UsageError
from fp8train.kernels.choice import Kernels
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.proof import proven
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.cluster.place import find_place
from fp8train.parallel.signals import stop_at_once
from fp8train.runs import preflight
from fp8train.runs.settings import load_config


def main(arguments):
    name, arrival, *rest = arguments
    with stop_at_once(), together(find_place(os.environ), Timeouts(float(arrival), peer=6)):
        globals()[name](current_group(), *rest)


def idle(group):
    print("ready", file=sys.stderr, flush=True)
    time.sleep(600)


def agree(group):
    assert group.gather({"square": group.index**2}) == [{"square": n} for n in (0, 1, 4)]
    assert group.decide(os.getpid) == group.gather(os.getpid())[0]
    print("only once")


def refuse(group):
    if group.index == 1:
        raise UsageError("one host has a typo.")
    group.meet()


def crash(group):
    [group.meet, {}.popitem][group.index]()


def abort(group):
    [group.meet, os.abort][group.index]()


def differ(group, what):
    if what == "versions" and group.index:
        preflight.versions = lambda own=preflight.versions(): own | {"jax": "0.1"}  # noqa: B008
    own = {"settings": "optimizer.lr", "paths": "data.path"}.get(what)
    preflight.check_settings(load_config([f"{own}={group.index + 1}"] if own else []))
    preflight.check_data({"content": group.index if what == "data" else "same"})


def prove(group):
    """Only process 1's kernel is wrong."""
    kernel = Kernel("doubling", lambda x, interpret: x * (2 + group.index), lambda x: x + x)

    def trace(kernels):
        jax.eval_shape(lambda x: kernels.run(kernel, x), jax.ShapeDtypeStruct((4, 4), "float32"))

    checked = proven(Kernels.INTERPRETED, trace, jax.local_devices()[0], runs=True)
    assert checked.fallbacks == {"doubling"}


def share(group, *folders):
    assert preflight.can_keep_compiles(Path(folders[0]))
    assert not preflight.can_keep_compiles(Path(folders[group.index]))
    preflight.check_shared(Path(folders[group.index]), seconds=0.5)


def fill(group, folder):
    shapes = {"weights": {"huge": jax.ShapeDtypeStruct((2**30, 2**30), "float32")}}
    config = load_config([]).resolved(steps=10, tokenizer_size=256)
    group.decide(lambda: preflight.check_room(Path(folder), config.checkpoint, shapes, 0, 10))
