"""What the processes of `test_peers.py` run: a group, and no model."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import jax
import pytest
from jax._src import cache_key
from jax.experimental.compilation_cache import compilation_cache

from fp8train.cli.together import together
from fp8train.config.schema import Timeouts
from fp8train.errors import Failure, UsageError
from fp8train.kernels.choice import Kernels
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.trials.choosing import Judge, chosen
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.cluster.place import find_place
from fp8train.parallel.compile_cache import share_or_drop_cache
from fp8train.parallel.devices import global_mesh
from fp8train.parallel.signals import stop_at_once
from fp8train.runs import preflight
from fp8train.runs.settings import load_config


def main(arguments):
    name, arrival, *rest = arguments
    handler = abort_handler()
    with stop_at_once(), together(find_place(os.environ), Timeouts(float(arrival), peer=6)):
        globals()[name](current_group(), *rest)
    assert abort_handler() == handler


def abort_handler():
    """The address of SIGABRT's handler, which is the first field of `struct sigaction`."""
    action = (ctypes.c_void_p * 32)()
    ctypes.CDLL(None).sigaction(signal.SIGABRT, None, action)
    return action[0]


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


def check(group, folder):
    """Run each of the checks that end no process. They share one start."""
    for each in (differ, share, fill, cache, prove):  # `cache` starts JAX's backend.
        (own := Path(folder, each.__name__)).mkdir(exist_ok=True)
        each(group, own)
        print(f"{each.__name__} passed", file=sys.stderr, flush=True)


def differ(group, _):
    preflight.check_settings(load_config([f"data.path={group.index + 1}"]))
    preflight.check_data({"content": "same"})
    with pytest.raises(UsageError, match=r"optimizer\.lr: 1\.0 -> 2\.0"):
        preflight.check_settings(load_config([f"optimizer.lr={group.index + 1}"]))
    with pytest.raises(UsageError, match="differ in their data"):
        preflight.check_data({"content": group.index})
    if group.index:
        preflight.versions = lambda own=preflight.versions(): own | {"jax": "0.1"}  # noqa: B008
    with pytest.raises(UsageError, match=r" -> 0\.1"):
        preflight.check_settings(load_config([]))


def prove(group, folder):
    """Only on process 1 is one kernel wrong, and another slow."""
    os.environ["XDG_CACHE_HOME"], index = f"{folder}/{group.index}", group.index

    def after(seconds):
        return lambda x, **_: jax.pure_callback(lambda x: time.sleep(seconds) or x, x, x)

    wrong = Kernel("doubling", lambda x, interpret: x * (2 + index), lambda x: x + x)
    slow = Kernel("waiting", after(0.3 * index), after(0.1))

    def trace(kernels):
        x = jax.ShapeDtypeStruct((4, 4), "float32")
        jax.eval_shape(lambda x: [kernels.run(kernel, x) for kernel in (wrong, slow)], x)

    checked = chosen(Kernels.INTERPRETED, trace, Judge(jax.local_devices()[0], timed=True))
    assert checked.fallbacks == {"doubling", "waiting"}


def cache(group, folder):
    """The user's own folder: one for both, one for each, none on one, and one for unlike cards."""
    mesh, folders = global_mesh(None, group.hosts), [f"{folder}/one", f"{folder}/other"]

    def is_kept(folder, card="H100"):
        # Unlike a GPU's, a CPU's part of the key differs between processes.
        cache_key._hash_accelerator_config = lambda digest, _: digest.update(card.encode())
        jax.config.update("jax_enable_compilation_cache", True)
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()
        share_or_drop_cache(mesh)
        return jax.config.jax_enable_compilation_cache

    assert is_kept(folders[0])
    assert not is_kept(folders[group.index])
    assert not is_kept([folders[0], None][group.index])
    assert not is_kept(folders[0], card=f"H100 with {81_559 - 2 * group.index} MiB")


def share(group, folder):
    (other := folder / "other").mkdir(exist_ok=True)
    with pytest.raises(UsageError, match=r"is not shared: process 1 \("):
        preflight.check_shared([folder, other][group.index], seconds=0.5)


def fill(group, folder):
    shapes = {"weights": {"huge": jax.ShapeDtypeStruct((2**30, 2**30), "float32")}}
    config = load_config([]).resolved(steps=10, tokenizer_size=256)
    with pytest.raises(Failure, match="Make room"):
        preflight.check_room(folder, config.checkpoint, shapes, 0, 10)
