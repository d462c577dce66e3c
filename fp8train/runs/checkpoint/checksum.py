"""A checksum computed where the array lies, and the same on any mesh. Orbax checks none."""

import jax
import jax.numpy as jnp
from jax import lax

from fp8train.numerics.noise import hashed, places


def checksum(x: jax.Array) -> jax.Array:
    """Return the sum, modulo 2^32, of a hash of each element's bits and its position.

    The hash is one-to-one in the bits, so a change to any single element changes the sum.
    """
    bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)
    return jnp.sum(hashed(bits + places(x.shape)), dtype=jnp.uint32)
