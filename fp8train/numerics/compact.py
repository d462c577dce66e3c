"""The formats of a compact optimizer state: a weight in 16 and 8 bits, and a moment in 8.

Each rounding takes `noise`, whose low bits are uniform, and is then stochastic, with no bias. With
None it goes to the nearest value.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, BFloat16, Float, Int8, UInt32

from fp8train.numerics.noise import hashed, places

Wide = Float[Array, "*shape"]
Noise = UInt32[Array, "*shape"] | None

CODE_NOISE_BITS = 12
"""How many bits of noise `encode` reads. `split` reads 8, and `to_bfloat16` 16."""

_KEPT = 4  # of a float32's 23 mantissa bits
_DROPPED = 23 - _KEPT
_ONE = np.uint32(127 << _KEPT)  # the bits of 1.0, without those


def bits_of(x: Wide) -> UInt32[Array, "*shape"]:
    """Return the bits of `x` as a float32."""
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)


def to_bfloat16(x: Wide, noise: UInt32[Array, "*shape"]) -> BFloat16[Array, "*shape"]:
    """Round a float32 to bfloat16."""
    rounded = _bfloat16((bits_of(x) + (noise & 0xFFFF)) >> 16)
    return jnp.where(jnp.isnan(x), x.astype(jnp.bfloat16), rounded)  # Its bits could carry over.


def add(a: BFloat16[Array, "*shape"], b: BFloat16[Array, "*shape"]) -> BFloat16[Array, "*shape"]:
    """Add two arrays. The noise comes from the sums and their positions, so it needs no key."""
    total = a.astype(jnp.float32) + b.astype(jnp.float32)
    return to_bfloat16(total, hashed(places(a.shape) + bits_of(total)))


def split(x: Wide, noise: Noise) -> tuple[BFloat16[Array, "*shape"], Int8[Array, "*shape"]]:
    """Round a finite float32 to 24 bits. Returns the bfloat16 nearest to that, and the rest.

    >>> high, low = split(jnp.float32(1 + 2**-15), None)
    >>> float(high), int(low), float(joined(high, low)) == 1 + 2**-15
    (1.0, 1, True)
    """
    kept = (bits_of(x) + (np.uint32(0x80) if noise is None else noise & 0xFF)) >> 8
    return _bfloat16((kept + 0x80) >> 8), lax.bitcast_convert_type(kept.astype("uint8"), jnp.int8)


def joined(high: BFloat16[Array, "*shape"], low: Int8[Array, "*shape"]) -> Wide:
    """Undo `split`."""
    bits = lax.bitcast_convert_type(high, jnp.uint16).astype(jnp.int32) << 16
    return lax.bitcast_convert_type(bits + (low.astype(jnp.int32) << 8), jnp.float32)


def encode(x: Wide, bound: Wide, dtype: Any, noise: Noise) -> Array:
    """Round `x` to a one-byte float with four mantissa bits, scaled by a power of two.

    The codes reach at least 1.93 times `bound`. As int8 they have a sign, and reach down to 2^-9
    of it. As uint8 they reach down to 2^-17, and only 0 becomes 0: Adam divides by these.

    >>> x, bound = jnp.float32([0.3, -0.001, 0]), jnp.float32([0.3] * 3)
    >>> decode(encode(x, bound, "int8", None), bound).tolist()
    [0.296875, -0.0009765625, 0.0]
    """
    y = jnp.abs(x) * _power_of_two(254 - _unit(bound, dtype))
    z = jnp.where(y < 1, y + 1, 2 * y)  # Subnormal codes are then the mantissas between 1 and 2.
    step = _DROPPED - CODE_NOISE_BITS
    added: Any = np.uint32(1 << _DROPPED - 1)
    if noise is not None:
        added = (noise & (1 << CODE_NOISE_BITS) - 1) << step | 1 << step - 1
    code = jnp.minimum(((bits_of(z) + added) >> _DROPPED) - _ONE, jnp.iinfo(dtype).max)
    code = code.astype(jnp.int32)
    if jnp.dtype(dtype) == jnp.uint8:
        return jnp.maximum(code, (x > 0).astype(jnp.int32)).astype(dtype)
    return jnp.where(x < 0, -code, code).astype(dtype)


def decode(codes: Array, bound: Wide) -> Wide:
    """Undo `encode`, given the same `bound`."""
    magnitude = jnp.abs(codes.astype(jnp.int32)).astype(jnp.uint32)
    z = lax.bitcast_convert_type((magnitude + _ONE) << _DROPPED, jnp.float32)
    y = jnp.where(z < 2, z - 1, z / 2) * _power_of_two(_unit(bound, codes.dtype))
    return jnp.where(codes < 0, -y, y)


def _unit(bound: Wide, dtype: Any) -> Array:
    """Return the biased exponent of the smallest normal code. No code is a subnormal float32."""
    binades = jnp.iinfo(dtype).max >> _KEPT
    return jnp.maximum((bits_of(bound) >> 23).astype(jnp.int32) + 2 - binades, _KEPT + 1)


def _power_of_two(biased: Array) -> Wide:
    return lax.bitcast_convert_type(biased << 23, jnp.float32)


def _bfloat16(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
