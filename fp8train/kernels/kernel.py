"""A fast path, with the reference that checks it and can stand in for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fp8train.parallel.layout import Axes

Options = dict[str, Any]
Sample = tuple[Sequence[Any], Options]
"""The arrays and the options of a trial. A shape with a type stands for normal random values."""


def fewer_rows(most: int, *arrays: jax.ShapeDtypeStruct | None, **options: Any) -> Sample:
    """Make a `Sample` of a call: arrays of the same widths, with at `most` so many rows.

    A scalar is a scale, under which some values overflow.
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
    sample: Callable[..., Sample] = fewer_rows  # given the most rows, and a call's shapes
    tolerance: float = 1e-2  # of each result, relative in the L2 norm
    differentiated: int = 0  # the first arrays whose gradients are checked too
    local: bool = True  # False if it sees whole arrays, and not one device's shards
    axes: tuple[Axes, ...] = ()  # then the logical axes of each, which give its shards
    meaning: Callable[[Any], Any] | None = None  # what is compared of a result, if not all
    stand_in: Callable[..., Any] | None = None  # what a run takes instead, if not the reference
