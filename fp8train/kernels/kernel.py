"""A fast path, with the reference that checks it and the pace at which its machine code runs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from fp8train.parallel.layout import Axes

TrialInputs = tuple[Sequence[Any], dict[str, Any]]
"""The arrays and the options of a trial. A `ShapeDtypeStruct` stands for normal random values."""

PERIOD = 1_000_003
"""A trial's random values repeat after so many. It is prime, so no two rows are alike."""


def fewer_rows(most: int, *arrays: jax.ShapeDtypeStruct | None, **options: Any) -> TrialInputs:
    """Return a call's own arrays, cut to `most` rows.

    A scalar is taken for a scale, and set so that some values overflow.
    """

    def like(x: jax.ShapeDtypeStruct) -> Any:
        if not x.shape:
            return np.float32(options["fmt"].largest / 3)
        return x.update(shape=(min(x.shape[0], most), *x.shape[1:])) if x.ndim > 1 else x

    return jax.tree.map(like, list(arrays)), options


@dataclass(frozen=True)
class Kernel:
    """A fast implementation of an operation, paired with its reference.

    Both functions take the same arrays and options. `fast` also takes `interpret`.
    """

    name: str  # on the console
    fast: Callable[..., Any]
    reference: Callable[..., Any]
    trial_inputs: Callable[..., TrialInputs] = fewer_rows  # given the most rows, and a call
    tolerance: float = 1e-2  # of each result, relative in the L2 norm
    differentiated: int = 0  # how many of the first arrays have their gradients checked too
    axes: tuple[Axes, ...] = ()  # each array's logical axes, if it takes whole arrays to shard
    local: bool = True  # whether it is called on one device's shards, inside `shard_map`
    compared: Callable[[Any], Any] = lambda x: x  # picks what a trial compares of a result
    fallback: Callable[..., Any] | None = None  # what a run falls back on, if not the reference


_SCOPE = re.compile(r"\bpace\[([^\]]*)\]")


class Pace(NamedTuple):
    """The counts from which `verify` works out how many instructions a kernel executes.

    A kernel states its pace at its launch, and it travels to the compiled program as a named scope.

    >>> pace = Pace(threads=256, trips=(2.5, 8))
    >>> Pace.of(f"jit(step)/{pace.name}/kernel") == pace
    True
    """

    threads: int  # in the whole grid, without the producers
    elements: int = 0  # of its result, if it works element by element
    taken: float = 1  # how often a long branch in its innermost loop is entered
    trips: tuple[float, ...] = ()  # of its loops, the outermost first, on average

    @property
    def name(self) -> str:
        return f"pace[{','.join(map(str, (*self[:-1], *self.trips)))}]"

    def scope(self) -> Any:
        return jax.named_scope(self.name)

    @classmethod
    def of(cls, scope: str) -> "Pace | None":
        """Read the pace from a path of named scopes, if it has one."""
        if not (found := _SCOPE.search(scope)):
            return None
        threads, elements, taken, *trips = found[1].split(",")
        return cls(int(threads), int(elements), float(taken), tuple(map(float, trips)))
