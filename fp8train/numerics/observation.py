"""What quantizing a tensor showed, in a form that may be summed.

Observations leave the backward pass as gradients, and JAX sums gradients wherever a layer is
reused, scanned, mapped or sharded. A sum of maxima is meaningless, so the amax travels as a
one-hot tally: in any sum of tallies, the highest occupied bin is still the maximum.

An observation is a float32 vector: `BINS` bins, then the counts of elements that overflowed,
that underflowed, and that were seen. All zeros means "not observed".
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fp8train.numerics.formats import Format

# A bin is a float32's 8 exponent bits and its top 3 mantissa bits, so it is at most 12.5% wide.
_DROPPED_BITS = 20
BINS = 2048
SIZE = BINS + 3


class Summary(NamedTuple):
    amax: Float[Array, "..."]  # rounded up to its bin; 0 if not observed, inf if not finite
    overflows: Float[Array, "..."]
    underflows: Float[Array, "..."]
    elements: Float[Array, "..."]

    def merge(self, other: "Summary") -> "Summary":
        counts = (a + b for a, b in zip(self[1:], other[1:], strict=True))
        return Summary(jnp.maximum(self.amax, other.amax), *counts)


def amax_of(x: Float[Array, "..."]) -> Float[Array, ""]:
    """The largest magnitude in `x`, as float32. A NaN counts as infinite."""
    magnitude = jnp.abs(x.astype(jnp.float32))
    return jnp.max(jnp.where(jnp.isnan(magnitude), jnp.inf, magnitude), initial=0.0)


def observe(x: Float[Array, "..."], scale: Float[Array, ""], fmt: Format) -> Float[Array, "size"]:
    """Observe `x` as it is quantized with `scale`."""
    magnitude = jnp.abs(x.astype(jnp.float32))
    scaled = magnitude * scale
    # The slack keeps the very element that set the scale from overflowing by a rounding error.
    overflows = jnp.sum(scaled > fmt.largest * (1 + 2.0**-21), dtype=jnp.float32)
    underflows = jnp.sum((magnitude > 0) & (scaled <= fmt.smallest / 2), dtype=jnp.float32)
    bits = lax.bitcast_convert_type(amax_of(x), jnp.int32)
    tally = jnp.arange(BINS) == (bits + (1 << _DROPPED_BITS) - 1) >> _DROPPED_BITS
    counts = jnp.stack([overflows, underflows, jnp.float32(x.size)])
    return jnp.concatenate([tally.astype(jnp.float32), counts])


def summarize(observations: Float[Array, "... size"]) -> Summary:
    """Read an observation, or any sum of them."""
    bins = lax.broadcasted_iota(jnp.int32, (*observations.shape[:-1], BINS), observations.ndim - 1)
    highest = jnp.max(jnp.where(observations[..., :BINS] > 0, bins, 0), axis=-1)
    amax = lax.bitcast_convert_type(highest << _DROPPED_BITS, jnp.float32)
    return Summary(amax, *jnp.moveaxis(observations[..., BINS:], -1, 0))
