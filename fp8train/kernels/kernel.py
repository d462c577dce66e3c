"""A fast path, with the reference that checks it and can take its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fp8train.parallel.layout import Axes

TrialInputs = tuple[Sequence[Any], dict[str, Any]]
"""The arrays and the options of a trial. A `ShapeDtypeStruct` stands for normal random values."""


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
