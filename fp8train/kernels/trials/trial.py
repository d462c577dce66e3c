"""One call of a kernel, checked against its reference and timed beside what would replace it."""

import functools
import logging
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.errors import first_line
from fp8train.kernels.choice import Call
from fp8train.kernels.kernel import Sample
from fp8train.kernels.trials.comparing import difference, hides_nan
from fp8train.parallel.compiler import compiler_options

log = logging.getLogger(__name__)

THREADS = 8  # Compiling takes most of the time, and mostly frees the interpreter's lock.

_ALL, _FEW = sys.maxsize, 256
_ROWS = (_ALL, 4096, _FEW)  # The call's own; and fewer, for as long as memory runs out.
_NO_ROOM = re.compile("RESOURCE_EXHAUSTED|out[ _]of[ _]memory|ALLOC_FAILED", re.IGNORECASE)
_PERIOD = 1_000_003  # Random values repeat after so many. It is prime, so no two rows are alike.
_BURST_SECONDS, _LONGEST_BURST, _ROUNDS = 0.02, 20, 5


class Verdict(NamedTuple):
    """What a trial has found."""

    fault: str | None = None
    raised: bool = False  # whether it failed as it ran, which may leave the device unusable
    seconds: float | None = None  # of one call, if it was timed; infinite if it did not fit
    instead: float | None = None  # the same, of its stand-in


class NoRoom(Exception):
    """The device's free memory does not hold even the smallest trial."""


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
        """Equal for the calls that one trial stands for."""
        arrays, options = self.sample(self.rows[0])
        types = [None if x is None else (x.shape, x.dtype.name) for x in arrays]
        return repr((self.call.kernel.name, types, sorted(options.items()), self.interpret))

    def sample(self, rows: int) -> Sample:
        return self.call.kernel.sample(rows, *self.call.shapes, **dict(self.call.options))


@dataclass
class Attempt:
    """A trial on one device. It calls `progress` after each stage that may take long."""

    trial: Trial
    device: Any
    progress: Callable[[], object] = lambda: None
    _programs: dict[tuple[int, Any], Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._kernel = self.trial.call.kernel
        self._fast = functools.partial(self._kernel.fast, interpret=self.trial.interpret)
        self._stand_in = self._kernel.stand_in or self._kernel.reference

    def compile_fault(self, *, all_of_it: bool = False) -> str | None:
        """Compile the fast path, or all that `verdict` will need. Returns why that fails, if so."""
        others: list[Any] = [self._kernel.reference, *[self._stand_in] * self.trial.timed]
        try:
            for function in (self._fast, *others * all_of_it):
                self._compiled(function, self.trial.rows[0])
        except Exception as error:  # Pallas, Mosaic, cuDNN and XLA raise all kinds.
            log.debug(f"{self._kernel.name} does not compile", exc_info=True)
            return first_line(error)
        return None

    def verdict(self) -> Verdict:
        if (fault := self.compile_fault()) and not _NO_ROOM.search(fault):
            return Verdict(fault)
        try:
            if (fault := self._fault_where_it_fits()) or not self.trial.timed:
                return Verdict(fault)
            return Verdict(None, False, *self._seconds())
        except NoRoom:
            raise
        except Exception as error:
            log.debug(f"{self._kernel.name} raised", exc_info=True)
            return Verdict(first_line(error), raised=True)

    def _fault_where_it_fits(self) -> str | None:
        for rows in self.trial.rows:
            if found := _unless_out_of_memory(functools.partial(self._fault, rows)):
                return found[0]
        raise NoRoom

    def _fault(self, rows: int) -> str | None:
        """Compare the results; and again with one NaN in the first array, which must show."""
        kernel, arrays = self._kernel, self._arrays(rows)

        def results() -> list[Any]:
            programs = (self._compiled(x, rows) for x in (self._fast, kernel.reference))
            return [self._finished(program(*arrays)) for program in programs]

        if found := difference(kernel, *results()):
            return found
        spoiled = np.array(arrays[0])
        spoiled.flat[spoiled.size // 7] = np.nan
        arrays[0] = jax.device_put(spoiled, self.device)
        return "it hides a NaN" if hides_nan(kernel, *results()) else None

    def _seconds(self) -> list[float]:
        """Time the fast path and its stand-in in turns. A burst of calls hides the host's delay."""
        rows, functions = self.trial.rows[0], (self._fast, self._stand_in)
        if not (found := _unless_out_of_memory(lambda: self._arrays(rows))):
            return [math.inf] * len(functions)

        def timed(function: Any, burst: int) -> float:
            program, start = self._compiled(function, rows), time.perf_counter()
            for _ in range(burst - 1):
                program(*found[0])
            self._finished(program(*found[0]))
            return (time.perf_counter() - start) / burst

        def first(function: Any) -> float:
            warm = _unless_out_of_memory(lambda: min(timed(function, 1) for _ in range(2)))
            return warm[0] if warm else math.inf

        times = [[first(function)] for function in functions]
        for _ in range(_ROUNDS):
            for function, own in zip(functions, times, strict=True):
                if own[0] < _BURST_SECONDS * _ROUNDS:  # A longer call is steady enough.
                    burst = min(math.ceil(_BURST_SECONDS / own[0]), _LONGEST_BURST)
                    own += _unless_out_of_memory(functools.partial(timed, function, burst))
        return [statistics.median(own) for own in times]

    def _finished(self, result: Any) -> Any:
        jax.block_until_ready(result)
        self.progress()
        return result

    def _arrays(self, rows: int) -> list[Any]:
        return [
            jax.device_put(
                _normal(x, seed) if isinstance(x, jax.ShapeDtypeStruct) else x, self.device
            )
            for seed, x in enumerate(self.trial.sample(rows)[0])
        ]

    def _compiled(self, function: Callable[..., Any], rows: int) -> Any:
        if (rows, function) not in self._programs:
            arrays, options = self.trial.sample(rows)
            mesh = jax.sharding.Mesh([self.device], "one")
            placed = functools.partial(
                jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P())
            )
            shapes = jax.tree.map(lambda x: placed(x.shape, x.dtype), arrays)
            passes = _both_passes(
                functools.partial(function, **options), self._kernel.differentiated
            )
            jitted = jax.jit(
                passes, compiler_options=compiler_options(self.device.platform, "local")
            )
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # It tells a kernel the cores.
                self._programs[rows, function] = jitted.lower(*shapes).compile()
            self.progress()
        return self._programs[rows, function]


def _unless_out_of_memory(action: Callable[[], Any]) -> list[Any]:
    """A list of the action's result, or an empty one."""
    try:
        return [action()]
    except Exception as error:
        if not _NO_ROOM.search(first_line(error)):
            raise
    return []


def _normal(like: jax.ShapeDtypeStruct, seed: int) -> np.ndarray:
    values = np.random.default_rng(seed).standard_normal(min(like.size, _PERIOD), np.float32)
    return np.resize(values.astype(like.dtype), like.shape)


def _both_passes(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Wrap `function` to return the gradients of its first `count` arguments too.

    Its result has the shape of the first, which serves backwards as that result's gradient.
    """

    def passes(*arrays: Any) -> Any:
        y, pullback = jax.vjp(lambda *some: function(*some, *arrays[count:]), *arrays[:count])
        return y, pullback(jnp.flip(arrays[0]))

    return passes if count else function
