"""Scales a tensor and rounds it to a narrow format."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from fp8train.numerics.formats import Format

# Within these bounds, a scale and its reciprocal are both normal float32 numbers.
MIN_SCALE, MAX_SCALE = 2.0**-126, 2.0**126


def scale_for(amax: Float[Array, "..."], largest: ArrayLike, margin: int) -> Float[Array, "..."]:
    """Return the scale that puts `amax` at `largest` / 2^margin. It is finite even for 0."""
    return jnp.clip(largest / amax * 2.0**-margin, MIN_SCALE, MAX_SCALE)


def quantize(
    x: Float[Array, "*shape"],
    scale: Float[Array, "..."],
    fmt: Format,
    holder: DTypeLike | None = None,
) -> Float[Array, "*shape"]:
    """Return `x * scale`, rounded to the nearest value of `fmt` and saturated at its largest.

    The result is a float8 array, or the same values in `holder`: bfloat16 and float32 hold both
    formats exactly. An infinity becomes NaN: saturating it would hide it from the step's finite
    check.
    """
    x = x.astype(jnp.float32)
    scaled = jnp.clip(x * scale, -fmt.largest, fmt.largest)
    scaled = jnp.where(jnp.isfinite(x), scaled, jnp.nan)
    if holder is None:
        return scaled.astype(fmt.dtype)
    up, down = _spacing(scaled, fmt)  # This is exact, and a CPU's float8 casts are far slower.
    return (lax.round(scaled * up, lax.RoundingMethod.TO_NEAREST_EVEN) * down).astype(holder)


def round_at_random(x: Float[Array, "*shape"], fmt: Format, key: Array) -> Float[Array, "*shape"]:
    """Round stochastically, so that the mean is `x`. It must be float32, and within the range."""
    up, down = _spacing(x, fmt)
    below = jnp.floor(x * up)
    return (below + (jax.random.uniform(key, x.shape) < x * up - below).astype(x.dtype)) * down


def _spacing(x: Float[Array, "*shape"], fmt: Format) -> tuple[Array, Array]:
    """Return the reciprocal of the gap between the format's values at each element, and the gap."""
    exponent = jnp.maximum(
        lax.bitcast_convert_type(x, jnp.int32) >> 23 & 0xFF, 127 + fmt.min_exponent
    )
    spacing = exponent - fmt.mantissa_bits  # biased, as a float32 holds it
    up = lax.bitcast_convert_type((254 - spacing) << 23, jnp.float32)
    return up, lax.bitcast_convert_type(spacing << 23, jnp.float32)
