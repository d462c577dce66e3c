"""What every casting kernel does to the values in its registers.

The references are `quantize` and `measure`, from `fp8train.numerics`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fp8train.numerics.formats import Format
from fp8train.numerics.observation import OVERFLOW_SLACK


class Cast(NamedTuple):
    values: jax.Array  # float8
    amax: jax.Array  # of their source
    counts: jax.Array  # of overflows, and of underflows
    transposed: jax.Array | None = None  # the same values, if the kernel wrote them both ways

    def like(self, shape: tuple[int, ...]) -> "Cast":
        return self._replace(values=self.values.reshape(shape))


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
        size = jnp.where(jnp.abs(x) < jnp.inf, jnp.abs(x), jnp.inf)
        over = size * multiplier > fmt.largest * OVERFLOW_SLACK
        under = (size > 0) & (size * multiplier <= fmt.smallest / 2)
        return cls(size, jnp.where(over, 1.0, 0.0), jnp.where(under, 1.0, 0.0))

    def merge(self, other: "Tally | None") -> "Tally":
        if other is None:
            return self
        counts = (self.overflows + other.overflows, self.underflows + other.underflows)
        return Tally(jnp.maximum(self.amax, other.amax), *counts)

    def reduce(self, axis: int | None = None) -> "Tally":
        return Tally(self.amax.max(axis), self.overflows.sum(axis), self.underflows.sum(axis))
