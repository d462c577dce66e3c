"""Scales as integer exponents of two, which makes their arithmetic exact.

An exponent that is known while tracing stays a Python int, and costs nothing at run time.
"""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Exponent = int | jax.Array
Rounding = Literal["down", "nearest", "up"]

ANY = -(2**24)
"""The exponent of data that are all zero, infinite or NaN. They fit any scale, so it is one that
loses every comparison. Sums and halves of it still do."""

LOWEST, HIGHEST = -126, 127  # float32's normal range

# What to add to a float32's bits so that cutting off its mantissa rounds this way.
_NUDGE = {"down": 0, "nearest": 0x800000 - 0x3504F4, "up": 0x7FFFFF}


def largest(*exponents: Exponent) -> Exponent:
    static = max((e for e in exponents if isinstance(e, int)), default=ANY)
    traced: list[Any] = list({id(e): e for e in exponents if not isinstance(e, int)}.values())
    if not traced:
        return static
    return functools.reduce(jnp.maximum, traced if static <= ANY else [*traced, static])


def at_most(exponent: Exponent, bound: int) -> Exponent:
    return min(exponent, bound) if isinstance(exponent, int) else jnp.minimum(exponent, bound)


def total(a: Exponent, b: Exponent) -> Exponent:
    """Return the exponent of a product."""
    if is_any(a) or is_any(b):
        return ANY
    if isinstance(a, int) or isinstance(b, int):
        return a if _is(b, 0) else b if _is(a, 0) else a + b
    return jnp.maximum(a + b, ANY)  # Or repeated squaring would wrap around.


def times(exponent: Exponent, power: int) -> Exponent:
    """Return the exponent of a power. The reciprocal of a zero fits any scale too."""
    if isinstance(exponent, int):
        return ANY if is_any(exponent) else exponent * power
    return jnp.where(exponent < -(2**12), ANY, exponent * power)


def is_any(exponent: Exponent) -> bool:
    """Whether it is known, while tracing, to be `ANY`."""
    return isinstance(exponent, int) and exponent < -(2**12)


def of_number(x: float, rounding: Rounding) -> int:
    """Return the exponent of a positive number that is known while tracing."""
    exact = math.log2(x)
    return {"down": math.floor(exact), "nearest": round(exact), "up": math.ceil(exact)}[rounding]


def of_array(x: jax.Array, rounding: Rounding = "down") -> jax.Array:
    """Return the exponent of each positive, normal number."""
    bits = lax.bitcast_convert_type(jnp.asarray(x).astype(jnp.float32), jnp.int32)
    return ((bits + _NUDGE[rounding]) >> 23) - 127


def power_of_two(exponent: Exponent) -> jax.Array:
    """Return 2^exponent as a float32 that is never 0 or inf. It is built from bits, to be exact."""
    if isinstance(exponent, int):
        return np.float32(2.0 ** min(max(exponent, LOWEST), HIGHEST))  # type: ignore[return-value]
    biased = lax.clamp(np.int32(1), exponent + 127, np.int32(254))
    return lax.bitcast_convert_type(biased << 23, jnp.float32)


def widen(x: jax.Array) -> jax.Array:
    return jnp.asarray(x, jnp.float32 if x.dtype.itemsize < 4 else x.dtype)


def shift(x: jax.Array, by: Exponent) -> jax.Array:
    """Return `x` * 2^by, in a wide type. An array of exponents meets the leading axes of `x`."""
    x = widen(x)
    if _is(by, 0) or is_any(by):
        return x
    factor = jnp.asarray(power_of_two(by), x.dtype)
    return x * lax.broadcast_in_dim(factor, x.shape, range(factor.ndim))


def shift_far(x: jax.Array, by: Exponent) -> jax.Array:
    """Return `x` * 2^by as `shift` does, but also where 2^by itself is beyond float32."""
    if isinstance(by, int) and LOWEST <= by <= HIGHEST:
        return shift(x, by)
    return shift(shift(x, by >> 1), by - (by >> 1))


def _is(exponent: Exponent, number: int) -> bool:
    return isinstance(exponent, int) and exponent == number
