"""Block scaling: a tensor is seen as a matrix, and each of its tiles gets a scale."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from fp8train.numerics.formats import Format
from fp8train.numerics.observation import STATISTICS_SCOPE

BLOCK = 128
"""The side of a tile under blockwise scaling, for which our GEMM is written."""

_MANTISSA = (1 << 23) - 1


@jax.tree_util.register_static
@dataclass(frozen=True)
class Tiling:
    """Cuts a tensor into tiles of `height` by `width`. Its first `lead` axes make up the rows.

    A tile is cut short at the matrix's edge. The tiles do not depend on the sharding.
    """

    lead: int
    height: int
    width: int

    def amax(self, x: Float[Array, "..."]) -> Array:
        """Return each tile's largest magnitude, as float32."""
        tiles = self._tiles(jnp.abs(x.astype(jnp.float32)))
        with jax.named_scope(STATISTICS_SCOPE):
            return tiles.max(axis=range(1, tiles.ndim, 2))

    def total(self, x: Float[Array, "..."]) -> Array:
        """Return each tile's sum."""
        tiles = self._tiles(x)
        return tiles.sum(axis=range(1, tiles.ndim, 2))

    def spread(self, by_tile: Array, shape: tuple[int, ...]) -> Array:
        """Broadcast each tile's entry to that tile's elements, in a tensor of this shape."""
        flat, padded, split = self._shapes(shape)
        whole = lax.broadcast_in_dim(by_tile, split, range(0, len(split), 2)).reshape(padded)
        return whole[tuple(map(slice, flat))].reshape(shape)

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of an array with an entry for each tile of a tensor of this shape."""
        return tuple(self._shapes(shape)[2][::2])

    def split(self, shape: tuple[int, ...], shard: tuple[int, ...], spec: Any) -> Any:
        """Derive the `grid`'s PartitionSpec from the tensor's; None if a tile spans two shards."""
        found: list[Any] = []
        for side, tile in ((slice(self.lead), self.height), (slice(self.lead, None), self.width)):
            first, sizes, own = len(_merged(shape[side], tile)) - 1, shape[side], shard[side]
            uneven = own[first] != sizes[first] and math.prod(own[first:]) % tile
            if uneven or own[first + 1 :] != sizes[first + 1 :]:
                return None
            found += tuple(spec)[side][: first + 1]
        return jax.P(*found)

    def _tiles(self, x: Array) -> Array:
        """Pad `x` with zeros, and reshape it so that the odd axes run within a tile."""
        flat, padded, split = self._shapes(x.shape)
        spare = [(0, full - size) for size, full in zip(flat, padded, strict=True)]
        return jnp.pad(x.reshape(flat), spare).reshape(split)

    def _shapes(self, shape: tuple[int, ...]) -> tuple[list[int], list[int], list[int]]:
        """Return the shape with axes merged; then padded to whole tiles; then split into tiles."""
        sides = ((shape[: self.lead], self.height), (shape[self.lead :], self.width))
        axes = [axis for sizes, tile in sides for axis in _merged(sizes, tile)]
        split = [n for size, tile in axes for n in (-(-size // tile), tile)]
        return [size for size, _ in axes], [size + -size % tile for size, tile in axes], split


def _merged(sizes: tuple[int, ...], tile: int) -> list[tuple[int, int]]:
    """Merge the axes that a tile spans, and return each axis's size and tile size.

    Other axes stay apart, since merging a sharded axis can cost an all-gather.
    """
    kept = max(len(sizes) - 1, 0)
    while kept and math.prod(sizes[kept:]) % tile:
        kept -= 1
    return [(size, 1) for size in sizes[:kept]] + [(math.prod(sizes[kept:]), tile)]


def exponent_for(amax: Float[Array, "..."], fmt: Format) -> Array:
    """Return the largest k within ±126 at which amax * 2^k fits; 0 if amax is 0 or not finite."""
    bits = lax.bitcast_convert_type(amax, jnp.int32)
    top = int(np.float32(fmt.largest).view(np.int32))
    beyond = jnp.where((bits & _MANTISSA) > (top & _MANTISSA), 1, 0)
    exponent = jnp.clip((top >> 23) - (bits >> 23 & 0xFF) - beyond, -126, 126)
    return jnp.where((amax > 0) & (amax < jnp.inf), exponent, 0)


def power_of_two(exponent: Array) -> Array:
    """Return 2^exponent exactly, which `exp2` does not."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
