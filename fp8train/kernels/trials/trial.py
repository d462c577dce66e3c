"""Checks one call of a kernel against its reference, and times it against its fallback."""

import contextlib
import functools
import logging
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.errors import first_line
from fp8train.kernels.choice import Call
from fp8train.kernels.kernel import PERIOD, Kernel, TrialInputs
from fp8train.parallel.compiler import compiler_options

log = logging.getLogger(__name__)

THREADS = 8  # Compiling takes most of the time, and mostly frees the interpreter's lock.

_ALL, _FEW = sys.maxsize, 256
_ROWS = (_ALL, 4096, _FEW)  # The call's own; and fewer, for as long as memory runs out.
# A kernel that exceeds a core's shared or tensor memory does so at any size: that is a fault.
_NO_ROOM = re.compile(
    r"RESOURCE_EXHAUSTED(?!: \w+ memory size limit)|out[ _]of[ _]memory|ALLOC_FAILED", re.IGNORECASE
)
_BURST_SECONDS, _LONGEST_BURST, _ROUNDS = 0.02, 20, 5


class Verdict(NamedTuple):
    """The outcome of a trial: the kernel's fault, or else its time."""

    fault: str | None = None
    raised: bool = False  # whether it failed as it ran, which may leave the device unusable
    seconds: float | None = None  # of one call, if it was timed; infinite if it did not fit
    fallback_seconds: float | None = None


@dataclass(frozen=True)
class Trial:
    """A call to be tried. It has the call's own shapes, except in the interpreter."""

    call: Call
    interpret: bool
    timed: bool = False

    @property
    def rows(self) -> Sequence[int]:
        return (_FEW,) if self.interpret else _ROWS

    @functools.cached_property
    def key(self) -> str:
        """The text that identifies this trial. Calls with the same inputs share it."""
        arrays, options = self.inputs(self.rows[0])
        types = [None if x is None else (x.shape, x.dtype.name) for x in arrays]
        return repr((self.call.kernel.name, types, sorted(options.items()), self.interpret))

    def inputs(self, rows: int) -> TrialInputs:
        return self.call.kernel.trial_inputs(rows, *self.call.shapes, **dict(self.call.options))


class Attempt:
    """Runs a trial on one device. It calls `progress` after each stage that may take long."""

    def __init__(self, trial: Trial, device: Any, progress: Any = lambda: None) -> None:
        self.trial, self.device, self.progress = trial, device, progress
        self._kernel = trial.call.kernel
        self._fast = functools.partial(self._kernel.fast, interpret=trial.interpret)
        self._fallback = self._kernel.fallback or self._kernel.reference
        self._programs: dict[tuple[int, Any], Any] = {}

    def compile_fault(self, *, all_of_it: bool = False) -> str | None:
        """Compile the fast path, or all that `verdict` will need. Returns why that fails, if so."""
        others: list[Any] = [self._kernel.reference, *[self._fallback] * self.trial.timed]
        try:
            for function in (self._fast, *others * all_of_it):
                self._compiled(function, self.trial.rows[0])
        except Exception as error:  # Pallas, Mosaic, cuDNN and XLA raise all kinds.
            log.debug(f"{self._kernel.name} does not compile", exc_info=True)
            return first_line(error)
        return None

    def verdict(self) -> Verdict | None:
        """Run the trial. None if the device's free memory does not hold even its smallest form."""
        if (fault := self.compile_fault()) and not _NO_ROOM.search(fault):
            return Verdict(fault)
        try:
            for rows in self.trial.rows:
                with _unless_out_of_memory():
                    if (fault := self._fault(rows)) or not self.trial.timed:
                        return Verdict(fault)
                    return Verdict(None, False, *self._seconds())
        except Exception as error:
            log.debug(f"{self._kernel.name} raised", exc_info=True)
            return Verdict(first_line(error), raised=True)
        return None

    def _fault(self, rows: int) -> str | None:
        """Compare the results; and again with one NaN in the first array, which must show."""
        kernel, arrays = self._kernel, self._arrays(rows)

        def results() -> list[Any]:
            programs = (self._compiled(x, rows) for x in (self._fast, kernel.reference))
            return [self._finished(program(*arrays)) for program in programs]

        if found := difference(kernel, *results()):
            return found
        if jnp.issubdtype(arrays[0].dtype, jnp.integer):  # Packed FP4 values have no NaN.
            return None
        spoiled = np.array(arrays[0])
        spoiled.flat[spoiled.size // 7] = np.nan
        arrays[0] = jax.device_put(spoiled, self.device)
        distances = jax.device_get(_distances(kernel.compared, *results()))
        return "it hides a NaN" if any(hidden for *_, hidden in distances) else None

    def _seconds(self) -> list[float]:
        """Time the fast path and its fallback in turns. A burst of calls hides the host's delay."""
        rows = self.trial.rows[0]
        times = {self._fast: [math.inf], self._fallback: [math.inf]}

        def timed(function: Any, burst: int) -> float:
            program, start = self._compiled(function, rows), time.perf_counter()
            for _ in range(burst - 1):
                program(*arrays)
            self._finished(program(*arrays))
            return (time.perf_counter() - start) / burst

        with _unless_out_of_memory():
            arrays = self._arrays(rows)
            for function, own in times.items():
                with _unless_out_of_memory():
                    own[0] = min(timed(function, 1) for _ in range(2))
        for function, own in [*times.items()] * _ROUNDS:
            if own[0] < _BURST_SECONDS * _ROUNDS:  # A longer call is steady enough.
                burst = min(math.ceil(_BURST_SECONDS / own[0]), _LONGEST_BURST)
                with _unless_out_of_memory():
                    own.append(timed(function, burst))
        return [statistics.median(own) for own in times.values()]

    def _finished(self, result: Any) -> Any:
        jax.block_until_ready(result)
        self.progress()
        return result

    def _arrays(self, rows: int) -> list[Any]:
        def drawn(seed: int, x: Any) -> Any:
            if not isinstance(x, jax.ShapeDtypeStruct):
                return x
            values = np.random.default_rng(seed).standard_normal(min(x.size, PERIOD), np.float32)
            return np.resize(values.astype(x.dtype), x.shape)

        arrays = [drawn(*each) for each in enumerate(self.trial.inputs(rows)[0])]
        return jax.device_put(arrays, self.device)

    def _compiled(self, function: Callable[..., Any], rows: int) -> Any:
        if (rows, function) not in self._programs:
            arrays, options = self.trial.inputs(rows)
            mesh = jax.sharding.Mesh([self.device], "one")
            where: Any = {"sharding": jax.NamedSharding(mesh, jax.P())}
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, **where), arrays)
            passes = _both_passes(function, options, self._kernel.differentiated)
            flags = compiler_options(self.device.platform, "local")
            jitted = jax.jit(passes, compiler_options=flags)
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # It tells a kernel the cores.
                self._programs[rows, function] = jitted.lower(*shapes).compile()
            self.progress()
        return self._programs[rows, function]


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    """Skip the rest of the block if the device runs out of memory."""
    try:
        yield
    except Exception as error:
        if not _NO_ROOM.search(first_line(error)):
            raise


def _both_passes(function: Any, options: dict[str, Any], count: int) -> Callable[..., Any]:
    """Bind the options, and have `function` return the gradients of its first `count` arrays too.

    The first array, flipped and in the shape of the result, serves as the cotangent.
    """
    function = functools.partial(function, **options)

    def passes(*arrays: Any) -> Any:
        y, pullback = jax.vjp(lambda *some: function(*some, *arrays[count:]), *arrays[:count])
        return y, pullback(jnp.resize(jnp.flip(arrays[0]), y.shape))

    return passes if count else function


def difference(kernel: Kernel, got: Any, want: Any) -> str | None:
    """Describe how a kernel's results differ from its reference's, or return None if they agree."""
    ours, theirs = ([(x.shape, x.dtype) for x in jax.tree.leaves(xs)] for xs in (got, want))
    if ours != theirs:
        return "its results have other shapes or types than its reference's"
    for error, size, outliers, _ in jax.device_get(_distances(kernel.compared, got, want)):
        if not error <= kernel.tolerance * size:
            return f"it is {error / (size or 1):.1%} from its reference"
        if outliers:
            return f"{outliers:,} of its results are far from its reference's"
    return None


@functools.partial(jax.jit, static_argnums=0)
def _distances(compared: Callable[[Any], Any], *results: Any) -> list[tuple[jax.Array, ...]]:
    sides = (jax.tree.leaves(compared(x)) for x in results)
    return [_distance(*(x.astype(jnp.float32) for x in pair)) for pair in zip(*sides, strict=True)]


def _distance(a: jax.Array, b: jax.Array) -> tuple[jax.Array, ...]:
    """Return the RMS of the error and of `b`, the outliers' count, and whether only `a` is finite.

    The outliers' bound is wide. Rounding may tip an element into the next FP8 value, up to a
    quarter away, and where large terms cancel, as in attention, only their rounding error is left.
    """
    error, size = jnp.abs(a - b), jnp.sqrt(jnp.mean(b * b))
    outliers = error > 0.3 * jnp.abs(b) + jnp.maximum(size / 2, jnp.abs(b).max() / 50)
    hidden = jnp.isfinite(a).all() & ~jnp.isfinite(b).all()
    return jnp.sqrt(jnp.mean(error * error)), size, outliers.sum(), hidden
