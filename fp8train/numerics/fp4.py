"""Rounds a tensor to NVFP4: E2M1 values, an E4M3 scale for each block, and an outer scale."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fp8train.numerics.blocks import Tiling, exponent_for, power_of_two
from fp8train.numerics.formats import E2M1, E4M3
from fp8train.numerics.quantize import MIN_SCALE, quantize, round_at_random

BLOCK = 16
_DEEPEST = 116  # A block's scale can be 2^-9, and its step must not be subnormal in float32.


class Rounded(NamedTuple):
    """A tensor in NVFP4, held in float32. It stands for `values * steps`."""

    values: Array  # of E2M1
    scales: Array  # of E4M3, one for each block
    steps: Array  # for each value, its block's scale times the outer scale


def outer_scale(amax: Array) -> Array:
    """Return Transformer Engine's outer scale, which puts `amax` at the top of the range."""
    scale = jnp.maximum(_over(amax, E4M3.largest * E2M1.largest), MIN_SCALE)
    return jnp.where((amax > 0) & jnp.isfinite(amax), scale, 1)


def short_outer_scale(amax: Array) -> Array:
    """Round `outer_scale` up to four significant bits. The product of two is a bfloat16.

    >>> short_outer_scale(2688 * jnp.float32([1.125, 1.126])).tolist()
    [1.125, 1.25]
    """
    bits = outer_scale(amax).view(jnp.uint32)
    return ((bits + 0xFFFFF) >> 20 << 20).view(jnp.float32)


def binary_outer_scale(amax: Array, top: float = E2M1.largest) -> Array:
    """Return the least power of two under which a block can hold `amax` as the value `top`.

    Under a power of two, a rounded tensor is exact in bfloat16. A block's rounding also does not
    depend on the other blocks, unless it is 2^14 times smaller than the largest.

    >>> binary_outer_scale(jnp.float32([2688, 2689, 0])).tolist()
    [1.0, 2.0, 1.0]
    """
    reach = replace(E2M1, largest=E4M3.largest * top)
    return power_of_two(-jnp.minimum(exponent_for(amax, reach), _DEEPEST))


def to_fp4(
    x: Array, tiling: Tiling, outer: Array, *, key: Array | None = None, top: float = E2M1.largest
) -> Rounded:
    """Round float32 `x`, with each block's largest value near `top`. With a `key`, at random."""
    scales = quantize(_over(tiling.amax(x), top) / outer, jnp.float32(1), E4M3, jnp.float32)
    steps = tiling.spread(scales * outer, x.shape)
    scaled = jnp.clip(x / jnp.where(steps == 0, jnp.inf, steps), -E2M1.largest, E2M1.largest)
    if key is None:
        return Rounded(quantize(scaled, jnp.float32(1), E2M1, jnp.float32), scales, steps)
    return Rounded(round_at_random(scaled, E2M1, key), scales, steps)


def four_over_six(x: Array, tiling: Tiling, outer: Array) -> Rounded:
    """Round each block with its largest value at 6 or at 4, whichever has less squared error.

    E2M1 has nothing between those two, which harms a block with many values near its largest.
    `outer` must leave room for the larger scales: see `binary_outer_scale`.
    """
    six, four = (to_fp4(x, tiling, outer, top=top) for top in (E2M1.largest, 4))
    errors = [tiling.total(jnp.square((y.values * y.steps - x) / outer)) for y in (six, four)]
    better = errors[1] < errors[0]
    each = tiling.spread(better, x.shape)
    return jax.tree.map(jnp.where, Rounded(each, better, each), four, six)


def _over(x: Array, divisor: float) -> Array:
    """Divide exactly. XLA would multiply by a rounded reciprocal, or join it with the next."""
    return lax.optimization_barrier(x / lax.optimization_barrier(jnp.float32(divisor)))
