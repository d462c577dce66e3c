"""The arithmetic that all casting kernels share, and the result of a cast with one scale."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fp8train.numerics.formats import Format
from fp8train.numerics.observation import OVERFLOW_SLACK


class Cast(NamedTuple):
    """A matrix in FP8 under one scale, with its statistics."""

    values: Array  # float8
    amax: Array  # before the cast
    counts: Array  # of overflows, and of underflows
    transposed: Array | None = None  # the same values, if the kernel wrote them both ways


def magnitude(x: Array) -> Array:
    """Return `abs(x)`, with infinity for a NaN."""
    return jnp.where(jnp.abs(x) < jnp.inf, jnp.abs(x), jnp.inf)


def scaled(x: Array, multiplier: Array) -> Array:
    """Return `x * multiplier` in float32, and NaN where `x` is not finite.

    The cast saturates, and would hide an infinity. `x * 0 + x` is a single fused instruction.
    """
    return (x * 0.0 + x).astype(jnp.float32) * multiplier


def out_of_range(x: Array, multiplier: Array, fmt: Format) -> tuple[Array, Array]:
    """Return 1 for each element that overflows, and 1 for each that underflows."""
    x = x.astype(jnp.float32)
    size = jnp.abs(x * multiplier)
    fits, lost = size <= fmt.largest * OVERFLOW_SLACK, (size <= fmt.smallest / 2) & (x != 0)
    return jnp.where(fits, 0.0, 1.0), jnp.where(lost, 1.0, 0.0)
