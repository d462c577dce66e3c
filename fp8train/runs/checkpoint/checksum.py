"""A checksum computed where the array lies, and the same on any mesh. Orbax checks none."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def checksum(x: jax.Array) -> jax.Array:
    """Return the sum, modulo 2^32, of a hash of each element's bits and its position.

    The hash is one-to-one in the bits, so a change to any single element changes the sum.
    """
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)
    place = jnp.zeros(x.shape, jnp.uint32)
    for axis, size in enumerate(x.shape):
        place = place * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    mixed = bits + (place + 1) * np.uint32(0x9E3779B9)
    for shift, odd in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's constants
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(odd)
    return jnp.sum(mixed ^ (mixed >> 16), dtype=jnp.uint32)
