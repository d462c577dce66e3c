"""A fast path, with the reference that checks it and can stand in for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

Options = dict[str, Any]
Sample = tuple[Sequence[Any], Options]
"""The arrays and the options of a small call."""

SAMPLE_ROWS = 256


def normal(shape: Sequence[int], dtype: Any, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def fewer_rows(*arrays: jax.ShapeDtypeStruct | None, **options: Any) -> Sample:
    """Make a small random `Sample` of a call: arrays of the same widths, with fewer rows.

    A scalar is a scale, under which some values overflow.
    """

    def like(seed: int, x: jax.ShapeDtypeStruct) -> Any:
        if not x.shape:
            return np.float32(options["fmt"].largest / 3)
        shape = (min(x.shape[0], SAMPLE_ROWS), *x.shape[1:]) if x.ndim > 1 else x.shape
        return normal(shape, x.dtype, seed)

    return [None if x is None else like(seed, x) for seed, x in enumerate(arrays)], options


@dataclass(frozen=True)
class Kernel:
    """A fast implementation of an operation, paired with its reference.

    Both functions take the same arrays and options. `fast` also takes `interpret`.
    """

    name: str  # on the console
    fast: Callable[..., Any]
    reference: Callable[..., Any]
    sample: Callable[..., Sample] = fewer_rows  # given the shapes and options of a real call
    tolerance: float = 1e-2  # of each result, relative in the L2 norm
    differentiated: int = 0  # the first arrays whose gradients are checked too
    local: bool = True  # False if it sees whole arrays, and not one device's shards
