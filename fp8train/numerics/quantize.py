"""Scaling a tensor into an FP8 format."""

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from fp8train.numerics.formats import Format

# Within these bounds, a scale and its reciprocal are both normal float32 numbers.
MIN_SCALE, MAX_SCALE = 2.0**-126, 2.0**126


def scale_for(amax: Float[Array, "..."], largest: ArrayLike, margin: int) -> Float[Array, "..."]:
    """The multiplier that puts `amax` at `largest` / 2^margin. Finite and positive, even at 0."""
    return jnp.clip(largest / amax * 2.0**-margin, MIN_SCALE, MAX_SCALE)


def quantize(
    x: Float[Array, "*shape"],
    scale: Float[Array, "..."],
    fmt: Format,
    holder: DTypeLike | None = None,
) -> Float[Array, "*shape"]:
    """`x * scale`, rounded to the nearest value of `fmt` and saturated at its largest.

    The result is a float8 array, or the same values in `holder`: bfloat16 and float32 hold both
    formats exactly. An infinity becomes NaN: saturating it would hide it from the step's finite
    check.
    """
    x = x.astype(jnp.float32)
    scaled = jnp.clip(x * scale, -fmt.largest, fmt.largest)
    scaled = jnp.where(jnp.isfinite(x), scaled, jnp.nan)
    return scaled.astype(fmt.dtype) if holder is None else _round(scaled, fmt).astype(holder)


def _round(x: Float[Array, "*shape"], fmt: Format) -> Float[Array, "*shape"]:
    """Round to nearest even with exact float32 arithmetic; a CPU's float8 casts are far slower."""
    exponent = jnp.maximum(
        lax.bitcast_convert_type(x, jnp.int32) >> 23 & 0xFF, 127 + fmt.min_exponent
    )
    spacing = exponent - fmt.mantissa_bits  # biased exponent of the gap between neighbours
    up = lax.bitcast_convert_type((254 - spacing) << 23, jnp.float32)
    down = lax.bitcast_convert_type(spacing << 23, jnp.float32)
    return lax.round(x * up, lax.RoundingMethod.TO_NEAREST_EVEN) * down
