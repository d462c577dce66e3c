"""Checks each fast path that a program uses against its reference, on the device that runs it."""

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.errors import first_line
from fp8train.kernels.choice import Call, Kernels, Rehearsal
from fp8train.kernels.kernel import Kernel, Sample, normal
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.compiler import compiler_options

log = logging.getLogger(__name__)

_THREADS = 8  # Compiling takes the time, and mostly frees the interpreter's lock.
_verdicts: dict[Any, str | None] = {}  # A process checks each call once, for all its programs.


def proven(
    kernels: Kernels,
    trace: Callable[[Kernels], object],
    device: Any,
    *,
    runs: bool,
    only: Collection[Kernel] | None = None,
) -> Kernels:
    """Check the kernels that `trace` calls, and return `kernels` with fallbacks for failures.

    A kernel falls back if it fails on any process.

    If the device `runs` nothing, a kernel need only compile for it. `only` spares all others.
    """
    group = current_group()
    while True:  # A form of attention may give way to another, which must then be checked too.
        rehearsal = Rehearsal()
        trace(replace(kernels, rehearsal=rehearsal))
        calls = [call for call in rehearsal.calls if only is None or call.kernel in only]
        own = faults(calls, device, interpret=kernels.interpret, runs=runs)
        failed: dict[str, str] = {}
        for index, found in enumerate(group.gather(own)):
            where = f"the {device.device_kind}" + f" of {group.name(index)}" * (group.count > 1)
            what = f"fails its check on {where}" if runs else f"does not compile here for {where}"
            for name, why in found.items():
                failed.setdefault(name, f"{name} {what} ({why})")
        if not failed:
            return kernels
        notice = f"{'; '.join(failed.values())}. A slower form takes over, with the same results."
        log.warning(notice, extra={"once": True})
        kernels = replace(kernels, fallbacks=kernels.fallbacks.union(failed))


def faults(calls: Iterable[Call], device: Any, *, interpret: bool, runs: bool) -> dict[str, str]:
    """Try a small version of each call, and return what is wrong with each kernel that fails."""
    trials: dict[Any, tuple[Kernel, Sample]] = {}
    for kernel, shapes, options in calls:
        arrays, small = sample = kernel.sample(*shapes, **dict(options))
        types = tuple(None if x is None else (x.shape, x.dtype) for x in arrays)
        trials[kernel, types, tuple(small.items()), device, interpret] = kernel, sample

    def fault(key: Any) -> str | None:
        if key not in _verdicts:
            _verdicts[key] = _fault(*trials[key], device, interpret=interpret, runs=runs)
        return _verdicts[key]

    with ThreadPoolExecutor(_THREADS, "proof") as threads:
        found = zip(trials.values(), threads.map(fault, trials), strict=True)
        return {kernel.name: why for (kernel, _), why in found if why}


def _fault(
    kernel: Kernel, sample: Sample, device: Any, *, interpret: bool, runs: bool
) -> str | None:
    arrays, options = sample
    placed = jax.NamedSharding(jax.sharding.Mesh([device], "one"), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), arrays)

    def compiled(function: Callable[..., Any], **more: Any) -> Any:
        passes = _both_passes(functools.partial(function, **options, **more), kernel.differentiated)
        jitted = jax.jit(passes, compiler_options=compiler_options(device.platform, "local"))
        return jitted.lower(*shapes).compile()

    try:
        fast = compiled(kernel.fast, interpret=interpret)
        got = jax.device_get(fast(*arrays)) if runs else None
    except Exception as error:  # Pallas, Mosaic, cuDNN and XLA raise all kinds.
        log.debug(f"{kernel.name} raised", exc_info=True)
        return first_line(error)
    if not runs:
        return None
    want = jax.device_get(compiled(kernel.reference)(*arrays))
    return _difference(jax.tree.leaves(got), jax.tree.leaves(want), kernel.tolerance)


def _both_passes(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Wrap `function` to return the gradients of its first `count` arguments too."""

    def passes(*arrays: Any) -> Any:
        y, pullback = jax.vjp(lambda *some: function(*some, *arrays[count:]), *arrays[:count])
        return y, pullback(jnp.asarray(normal(y.shape, y.dtype, seed=len(arrays))))

    return passes if count else function


def _difference(got: Sequence[Any], want: Sequence[Any], tolerance: float) -> str | None:
    """Describe how a kernel's results differ from its reference's, or return None if they agree.

    Rounding may tip an element into the next FP8 value, which is up to a quarter away.
    """
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in want]:
        return "its results have other shapes or types than its reference's"
    for a, b in zip(got, want, strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        error, size = np.abs(a - b), np.sqrt(np.mean(b * b))
        overall = np.sqrt(np.mean(error * error))
        if not overall <= tolerance * size:
            return f"it is {overall / (size or 1):.1%} from its reference"
        if stray := np.count_nonzero(error > 0.3 * np.abs(b) + size / 2):
            return f"{stray:,} of its results are far from its reference's"
    return None
