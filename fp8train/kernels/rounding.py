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
    counts = jnp.stack([seen.overflows, seen.underflows])
    return Cast(values, seen.amax, counts, values.T if both_ways else None)


def magnitude(x: jax.Array) -> jax.Array:
    """A NaN counts as infinite."""
    return jnp.where(jnp.abs(x) < jnp.inf, jnp.abs(x), jnp.inf)


def saturate(x: jax.Array, multiplier: jax.Array, fmt: Format) -> jax.Array:
    """`x * multiplier` within the format's range, and NaN where `x` is not finite."""
    clipped = jnp.minimum(jnp.maximum(x * multiplier, -fmt.largest), fmt.largest)
    return jnp.where(jnp.abs(x) < jnp.inf, clipped, jnp.nan)


class Tally(NamedTuple):
    """Elementwise, so that each thread keeps its own and none waits for a reduction."""

    amax: jax.Array
    overflows: jax.Array
    underflows: jax.Array

    @classmethod
    def of(cls, x: jax.Array, multiplier: jax.Array, fmt: Format) -> "Tally":
        size = magnitude(x)
        over = size * multiplier > fmt.largest * OVERFLOW_SLACK
        under = (size > 0) & (size * multiplier <= fmt.smallest / 2)
        return cls(size, jnp.where(over, 1.0, 0.0), jnp.where(under, 1.0, 0.0))

    def merge(self, other: "Tally | None") -> "Tally":
        if other is None:
            return self
        counts = (self.overflows + other.overflows, self.underflows + other.underflows)
        return Tally(jnp.maximum(self.amax, other.amax), *counts)

    def reduce(self, axis: int | tuple[int, ...] | None = None) -> "Tally":
        return Tally(self.amax.max(axis), self.overflows.sum(axis), self.underflows.sum(axis))
