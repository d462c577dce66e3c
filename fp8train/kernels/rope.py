"""RoPE on one device, and a kernel that undoes it on attention's gradients and casts them.

The projection's result holds, for each key head, its queries, then its key, then its value.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from fp8train.kernels import tiles
from fp8train.kernels.cast import casting_kernel
from fp8train.kernels.frames import Frame

HEAD_SIZES = (64, 128)  # A tile is one head, and registers hold half of it at a time.


def rotate(
    x: Float[Array, "... dim"], cos: Float[Array, "*tokens half"], sin: Float[Array, "*tokens half"]
) -> Array:
    """Rotate feature i with feature i + half. With no concatenation, XLA reads `x` once."""
    pairs = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
    cos, sin = (jnp.expand_dims(table, range(table.ndim - 1, x.ndim)) for table in (cos, sin))
    signs = jnp.expand_dims(jnp.float32([[-1], [1]]), range(x.ndim - 1))
    return (pairs * cos + jnp.flip(pairs, -2) * (signs * sin)).astype(x.dtype).reshape(x.shape)


def backward(dq: Array, dk: Array, dv: Array, cos: Array, sin: Array) -> Array:
    """Return the gradient of the projection's result. `dq` has a group axis before its last."""
    pieces = (rotate(dq, cos, -sin), rotate(dk, cos, -sin)[..., None, :], dv[..., None, :])
    return jnp.concatenate(pieces, axis=-2)


def _tiled(dq: Array, dk: Array, dv: Array, cos: Array, sin: Array) -> tiles.TileSource:
    """Describe `backward` to the cast. All five arrays are matrices with a row for each token."""
    (height, half), group = cos.shape, dq.shape[1] // dk.shape[1]

    def fragments(frame: Frame, _: Any, refs: Any, scratch: Any) -> Iterator[tiles.Fragment]:
        key_head = lax.div(frame.block_index(1), group + 2)
        slot = lax.rem(frame.block_index(1), group + 2)
        heads = (key_head * group + jnp.minimum(slot, group - 1), key_head, key_head)
        parts = [
            ref.at[tiles.own_rows(frame), pl.ds(head * 2 * half, 2 * half)]
            for ref, head in zip(refs, heads, strict=False)
        ]
        load, tile = frame.fetch_one(jnp.maximum(slot - group + 1, 0), parts, scratch)
        turns = jnp.where(slot <= group, 1.0, 0.0)  # Values are not rotated.
        strips = (pl.ds(0, half), pl.ds(half, half))
        for band in tiles.bands():
            a, b = (load(band, strip).astype(jnp.float32) for strip in strips)
            cos, sin = (frame.load(ref.at[tiles.own_rows(frame, band)]) for ref in refs[3:])
            cos, sin = cos * turns + (1 - turns), sin * turns
            for strip, y in zip(strips, (a * cos + b * sin, b * cos - a * sin), strict=True):
                x = y.astype(dq.dtype)
                yield tiles.Fragment(band, strip, 0, x, frame.stash(x, tile.at[band, strip]))

    grid = tiles.TileGrid(height, dq.shape[1] + 2 * dk.shape[1], 1, 2 * half, half, [dq.dtype])
    return tiles.TileSource("rope_gradient_cast", (dq, dk, dv, cos, sin), grid, fragments)


def _backward_of_matrices(dq: Array, dk: Array, dv: Array, cos: Array, sin: Array) -> Array:
    rows, dim = len(dq), 2 * cos.shape[1]
    dk, dv = dk.reshape(rows, -1, dim), dv.reshape(rows, -1, dim)
    return backward(dq.reshape(*dk.shape[:2], -1, dim), dk, dv, cos, sin).reshape(rows, -1)


BACKWARD_CAST = casting_kernel("RoPE's gradient + cast", _backward_of_matrices, _tiled)
