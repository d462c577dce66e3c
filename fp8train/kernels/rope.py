"""RoPE on one device, and a kernel that undoes it on attention's gradients and casts them.

The projection's result holds, for each key head, its queries, then its key, then its value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from fp8train.kernels import tiles
from fp8train.kernels.cast import casting_kernel
from fp8train.kernels.frames import Frame
from fp8train.numerics.formats import Format

HEAD_SIZES = (64, 128)  # A tile is one head, and registers hold half of it at a time.


def rotate(
    x: Float[Array, "... dim"], cos: Float[Array, "*tokens half"], sin: Float[Array, "*tokens half"]
) -> Array:
    """Feature i turns with feature i + half. With no concatenation, XLA reads `x` once."""
    pairs = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
    cos, sin = (jnp.expand_dims(table, range(table.ndim - 1, x.ndim)) for table in (cos, sin))
    signs = jnp.expand_dims(jnp.float32([[-1], [1]]), range(x.ndim - 1))
    return (pairs * cos + jnp.flip(pairs, -2) * (signs * sin)).astype(x.dtype).reshape(x.shape)


def backward(dq: Array, dk: Array, dv: Array, cos: Array, sin: Array) -> Array:
    """The gradient of the projection's result. `dq` has an axis for the group, before the last."""
    pieces = (rotate(dq, cos, -sin), rotate(dk, cos, -sin)[..., None, :], dv[..., None, :])
    return jnp.concatenate(pieces, axis=-2)


@dataclass(frozen=True)
class _Gradients:
    """A `tiles.TileSource`. All five are matrices with a row for each token."""

    dq: jax.Array
    dk: jax.Array
    dv: jax.Array
    cos: jax.Array
    sin: jax.Array
    name = "rope_gradient_cast"

    def arrays(self) -> Sequence[jax.Array]:
        return self.dq, self.dk, self.dv, self.cos, self.sin

    def cut(self) -> tiles.Cut:
        (height, half), width = self.cos.shape, self.dq.shape[1] + 2 * self.dk.shape[1]
        return tiles.Cut(height, width, 1, 2 * half, half, [self.dq.dtype])

    def pieces(self, frame: Frame, refs: Sequence[Any], scratch: Any) -> Iterator[tiles.Piece]:
        half, group = self.cos.shape[1], self.dq.shape[1] // self.dk.shape[1]
        key_head, slot = lax.div(frame.place(1), group + 2), lax.rem(frame.place(1), group + 2)
        heads = (key_head * group + jnp.minimum(slot, group - 1), key_head, key_head)
        parts = [
            ref.at[tiles.own_rows(frame), pl.ds(head * 2 * half, 2 * half)]
            for ref, head in zip(refs, heads, strict=False)
        ]
        load, tile = frame.fetch_one(jnp.maximum(slot - group + 1, 0), parts, scratch)
        turns = jnp.where(slot <= group, 1.0, 0.0)  # A value has no position.
        strips = (pl.ds(0, half), pl.ds(half, half))
        for band in tiles.bands():
            a, b = (load(band, strip).astype(jnp.float32) for strip in strips)
            cos, sin = (frame.load(ref.at[tiles.own_rows(frame, band)]) for ref in refs[3:])
            cos, sin = cos * turns + (1 - turns), sin * turns
            for strip, y in zip(strips, (a * cos + b * sin, b * cos - a * sin), strict=True):
                x = y.astype(self.dq.dtype)
                yield tiles.Piece(band, strip, 0, x, frame.parked(x, tile.at[band, strip]))


def cast_backward(*arrays: Any, fmt: Format, interpret: Any) -> Any:
    """`backward` of matrices, cast both ways. The scale comes last."""
    return tiles.cast_tiles(_Gradients(*arrays[:-1]), arrays[-1], fmt, interpret)


def _backward_of_matrices(dq: Array, dk: Array, dv: Array, cos: Array, sin: Array) -> Array:
    rows, dim = len(dq), 2 * cos.shape[1]
    dk, dv = dk.reshape(rows, -1, dim), dv.reshape(rows, -1, dim)
    return backward(dq.reshape(*dk.shape[:2], -1, dim), dk, dv, cos, sin).reshape(rows, -1)


BACKWARD_CAST = casting_kernel(
    "RoPE's gradient + cast", _backward_of_matrices, None, cast_backward, _Gradients
)
