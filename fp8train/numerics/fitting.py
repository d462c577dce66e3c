"""Searches for the best scale of each row of a weight that is rounded to E4M3 only once.

A float's rounding error hardly depends on its binade, but it does on where it falls between two
values. A row's few largest elements make much of its error, so it pays to try several scales.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from fp8train.numerics.formats import E4M3
from fp8train.numerics.quantize import quantize

# What a row's largest element may become: each of E4M3's values, down through one binade.
_TOPS = (448, 416, 384, 352, 320, 288, 256, 240)
_SMALLEST = 2.0**-120


def fitted_steps(
    x: jax.Array, axes: Sequence[int], allowed: Callable[[jax.Array], jax.Array] = lambda x: x
) -> jax.Array:
    """Return the divisor of each slice of `x` over `axes` that gives the least error in E4M3.

    `allowed` rounds a divisor up to one that can be stored. The result broadcasts against `x`.
    """
    x = x.astype(jnp.float32)
    amax = jnp.abs(x).max(axes, keepdims=True)

    def step(top: jax.Array) -> jax.Array:
        return allowed(jnp.maximum(amax / top, _SMALLEST))

    def error(top: jax.Array) -> jax.Array:
        scaled = x / step(top)
        off = quantize(scaled, jnp.float32(1), E4M3, jnp.float32) - scaled
        return jnp.square(off / top).sum(axes, keepdims=True)

    tops = jnp.float32(_TOPS)
    return step(tops[jax.lax.map(error, tops).argmin(0)])
