"""Encodes the statistics of a quantized tensor as an *observation*, which may be summed.

Observations leave the backward pass as gradients, and JAX sums gradients wherever a layer is
reused, scanned, mapped or sharded. A sum of maxima is meaningless, so the amax travels as a
one-hot tally: in any sum of tallies, the highest occupied bin is still the maximum.

An observation is a float32 vector: `BINS` bins, then the counts of elements that overflowed,
that underflowed, and that were seen, then the sum over elements of log2 of their scale.
All zeros means "not observed".
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from fp8train.numerics.formats import Format

# A bin is a float32's 8 exponent bits and its top 3 mantissa bits, so it is at most 12.5% wide.
_DROPPED_BITS = 20
BINS = 2048
SIZE = BINS + 4

# Keeps the very element that set the scale from overflowing by a rounding error.
OVERFLOW_SLACK = 1 + 2.0**-21

STATISTICS_SCOPE = "scale_statistics"
"""The named scope of every reduction that serves a scale, so that `verify` can count them."""


class Summary(NamedTuple):
    """The statistics of a quantized tensor."""

    amax: Float[Array, "..."]  # 0 if not observed, inf if not finite
    overflows: Float[Array, "..."]
    underflows: Float[Array, "..."]
    elements: Float[Array, "..."]
    log_scales: Float[Array, "..."]  # log2 of the scale, summed over the elements

    def merge(self, other: "Summary") -> "Summary":
        counts = (a + b for a, b in zip(self[1:], other[1:], strict=True))
        return Summary(jnp.maximum(self.amax, other.amax), *counts)


def amax_of(x: Float[Array, "..."]) -> Float[Array, ""]:
    """Return the largest magnitude in `x`, as float32. A NaN counts as infinite."""
    return _from_bits(jnp.max(_magnitude_bits(x), initial=0))


@jax.named_scope(STATISTICS_SCOPE)
def measure(
    x: Float[Array, "..."],
    scale: Float[Array, "..."],
    fmt: Format,
    *,
    jointly: bool = False,
    typical: Float[Array, ""] | None = None,
) -> Summary:
    """Find the amax of `x`, and count the overflows and underflows of its cast under `scale`.

    Where `scale` differs between elements, `typical` is the one to report.

    `jointly` uses one reduction of three integers. On a CPU that is ten times faster, but across
    GPUs it costs an all-gather for each tensor, where plain reductions share one all-reduce.
    """
    bits = _magnitude_bits(x)
    scaled = jnp.abs(x.astype(jnp.float32)) * scale
    overflow = scaled > fmt.largest * OVERFLOW_SLACK
    underflow = (bits > 0) & (scaled <= fmt.smallest / 2)
    if jointly and x.size < 2**31:
        highest, overflows, underflows = lax.reduce(
            (bits, overflow.astype(jnp.int32), underflow.astype(jnp.int32)),
            (np.int32(0),) * 3,
            lambda a, b: (jnp.maximum(a[0], b[0]), a[1] + b[1], a[2] + b[2]),
            range(x.ndim),
        )
    else:
        highest = bits.max(initial=0)
        overflows, underflows = overflow.sum(dtype=jnp.float32), underflow.sum(dtype=jnp.float32)
    exponent = jnp.log2(scale if typical is None else typical)
    counts = (overflows, underflows, x.size, float(x.size) * exponent)
    return Summary(_from_bits(highest), *map(jnp.float32, counts))


def observe(measured: Sequence[Summary]) -> Float[Array, "tensors size"]:
    """Encode each summary as an observation."""
    amax, *counts = jnp.array(measured).T[..., None]
    bits = lax.bitcast_convert_type(amax, jnp.int32)
    tally = jnp.arange(BINS)[None] == (bits + (1 << _DROPPED_BITS) - 1) >> _DROPPED_BITS
    return jnp.concatenate([tally.astype(jnp.float32), *counts], axis=-1)


def discount(shares: Float[Array, "tensors"]) -> Float[Array, "tensors size"]:
    """Return the factors that take padding out of observations, given each tensor's real share."""
    return jnp.where(jnp.arange(SIZE)[None] >= SIZE - 2, shares[:, None], 1)


def summarize(observations: Float[Array, "... size"]) -> Summary:
    """Read an observation, or any sum of them. The amax comes back rounded up to its bin."""
    bins = lax.broadcasted_iota(jnp.int32, (*observations.shape[:-1], BINS), observations.ndim - 1)
    highest = jnp.max(jnp.where(observations[..., :BINS] > 0, bins, 0), axis=-1)
    amax = _from_bits(highest << _DROPPED_BITS)
    return Summary(amax, *jnp.moveaxis(observations[..., BINS:], -1, 0))


def _magnitude_bits(x: Float[Array, "..."]) -> Int[Array, "..."]:
    """Return integers that sort as the magnitudes do, with NaNs above infinity."""
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF


def _from_bits(bits: Int[Array, "..."]) -> Float[Array, "..."]:
    return lax.bitcast_convert_type(jnp.minimum(bits, 0x7F800000), jnp.float32)
