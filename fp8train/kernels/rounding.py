"""What every casting kernel does to the values in its registers.

Given no scale, such a kernel only measures the amax, from which current scaling takes one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fp8train.numerics.formats import Format
from fp8train.numerics.observation import OVERFLOW_SLACK, amax_of, measure
from fp8train.numerics.quantize import quantize


class Cast(NamedTuple):
    """What a casting kernel returns."""

    values: jax.Array  # float8
    amax: jax.Array  # of their source
    counts: jax.Array  # of overflows, and of underflows
    transposed: jax.Array | None = None  # the same values, if the kernel wrote them both ways


def reference(x: jax.Array, scale: jax.Array | None, fmt: Format, both_ways: bool) -> Any:
    """A `Cast` of the matrix `x` in plain JAX; or with no scale, its amax."""
    x = jax.lax.optimization_barrier(x)  # XLA would otherwise skip the rounding to its type.
    if scale is None:
        return amax_of(x)
    values, seen = quantize(x, scale, fmt), measure(x, scale, fmt)
    counts = jnp.stack([seen.overflows + jnp.isnan(x).sum(dtype=jnp.float32), seen.underflows])
    return Cast(values, seen.amax, counts, values.T if both_ways else None)


def magnitude(x: jax.Array) -> jax.Array:
    """Return `abs(x)`, with infinity for a NaN."""
    return jnp.where(jnp.abs(x) < jnp.inf, jnp.abs(x), jnp.inf)


def sized(x: jax.Array, interpret: Any) -> jax.Array:
    """`abs(x)`, for a maximum that hides no NaN. The card's keeps one, and a CPU's may not."""
    return magnitude(x) if interpret else jnp.abs(x)


def scaled(x: jax.Array, multiplier: jax.Array) -> jax.Array:
    """Return `x * multiplier` in float32, and NaN where `x` is not finite.

    The cast saturates, and would hide an infinity. Adding `x * 0` takes one instruction for two.
    """
    return (x * 0.0 + x).astype(jnp.float32) * multiplier


def narrowed(y: jax.Array, dtype: Any, interpret: Any) -> jax.Array:
    """Round float32 values to an FP8 type. The card's instruction saturates, and XLA's does not."""
    if interpret:
        largest = float(jnp.finfo(dtype).max)
        y = jnp.where(jnp.isnan(y), jnp.nan, jnp.clip(y, -largest, largest))
    return y.astype(dtype)


def overflowed(y: jax.Array, fmt: Format) -> jax.Array:
    """Whether scaled values lie beyond the format, or are NaN."""
    return ~(jnp.abs(y) <= fmt.largest * OVERFLOW_SLACK)


def losses(x: jax.Array, multiplier: jax.Array, fmt: Format) -> tuple[jax.Array, jax.Array]:
    """Return 1 for each element that overflows, and 1 for each that underflows."""
    x = x.astype(jnp.float32)
    size = jnp.abs(x * multiplier)
    fits, lost = size <= fmt.largest * OVERFLOW_SLACK, (size <= fmt.smallest / 2) & (x != 0)
    return jnp.where(fits, 0.0, 1.0), jnp.where(lost, 1.0, 0.0)
