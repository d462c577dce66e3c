"""Random bits from a hash of each element's position. Checkpoints' checksums use it too."""

import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32


def hashed(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Scramble each element's bits, one to one."""
    for shift, odd in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's constants
        x = (x ^ (x >> shift)) * np.uint32(odd)
    return x ^ (x >> 16)


def places(shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    """Give each element a number of its own from its position, modulo 2^32, alike on any mesh."""
    place = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        place = place * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return (place + 1) * np.uint32(0x9E3779B9)


def noise_for(name: str, shape: tuple[int, ...], draw: Any) -> UInt32[Array, "*shape"]:
    """Return random bits that follow from an array's name, each position and the uint32 `draw`.

    It takes a few integer operations an element, so it costs nothing in a pass over memory.
    """
    return hashed(places(shape) + hashed(draw ^ np.uint32(zlib.crc32(name.encode()))))
