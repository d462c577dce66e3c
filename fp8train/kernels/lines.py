"""Reads a tile so that each thread holds one of its 128 lines: a row, or a column.

A block of values that share a scale then lies in one thread, which needs no other to round it.
Arrays have a row for each line. A `SPAN` of each is read at a time, and dealt out by place: the
first array has the first value of each block, the second the second, and so on. So all work on a
block is element by element. As in `frames`, the base class serves the interpreters.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fp8train import compat
from fp8train.kernels import microblocks, tiles
from fp8train.kernels.block_cast import Way
from fp8train.kernels.frames import THREADS, Frame
from fp8train.numerics.formats import E2M1
from fp8train.numerics.quantize import quantize

SPAN = 64
STARTS = (0, SPAN)

Dealt = Sequence[Array]
"""A span of each line, as float32 arrays of lines x blocks: one for each place in a block."""

_DROPPED = 22  # the bits of a float32's mantissa that E2M1 lacks

# Under a mesh, Mosaic may take any card for a Hopper, and then refuses its own casts of E2M1.
# PTX puts a cast's first operand in the high bits.
_PAIRS = "".join(f"cvt.rn.satfinite.e2m1x2.f32 b{n}, ${2 * n + 2}, ${2 * n + 1};" for n in range(4))
_PACK = "{ .reg .b8 b<4>; " + _PAIRS + " mov.b32 $0, {b0, b1, b2, b3}; }"
_UNPACK = [
    "{ .reg .b8 b<4>; mov.b32 {b0, b1, b2, b3}, $1; " + f"cvt.rn.f16x2.e2m1x2 $0, b{n}; }}"
    for n in range(4)
]


def lines_for(frame: Frame) -> "Lines":
    return Lines(frame) if frame.interpret else _MosaicLines(frame)


class Lines:
    """The operations on lines, as an interpreter runs them."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def tile(self, fragments: Sequence[tiles.Fragment], ref: Any, *, held: bool) -> Any:
        """Return the tile that these fragments make up. Unless it is `held`, it goes to `ref`."""
        bands = tiles.bands()
        return jnp.block([[x.values for x in fragments if x.band == band] for band in bands])

    def read(self, tile: Any, way: Way, start: int, block: int) -> Dealt:
        """Load a span of each row or each column, in blocks of this size."""
        return self.dealt((tile if way == "rows" else tile.T)[:, start : start + SPAN], block)

    def dealt(self, x: Array, block: int) -> Dealt:
        """Deal out values that lie side by side."""
        return jnp.unstack(x.astype(jnp.float32).reshape(len(x), -1, block), axis=2)

    def merged(self, values: Dealt, dtype: Any = jnp.float32) -> Array:
        """Put dealt values back side by side, to be cast to `dtype`."""
        return jnp.stack(values, -1).reshape(len(values[0]), -1)

    def rewrite(self, tile: Any, start: int, rows: Dealt) -> Any:
        """Return the tile with this span of its rows replaced."""
        return lax.dynamic_update_slice(tile, self.merged(rows).astype(tile.dtype), (0, start))

    def write_fp8(self, ref: Any, start: int, values: Dealt) -> None:
        """Round a span to the type of `ref`, and store it."""
        ref[:, pl.ds(start, SPAN)] = self.frame.to_fp8(self.merged(values, ref.dtype), ref.dtype)

    def to_fp4(self, values: Dealt) -> Array:
        """Round to E2M1, saturate, and pack two values to a byte."""
        return microblocks.packed(quantize(self.merged(values), jnp.float32(1), E2M1, jnp.float32))

    def from_fp4(self, packed: Array, block: int) -> Dealt:
        """Undo `to_fp4`."""
        return self.dealt(microblocks.unpacked(packed), block)

    def write_scales(self, ref: Any, spans: Sequence[Array]) -> None:
        """Store the bytes of a tile's scales, given each span's, in the tensor cores' layout."""
        ref[...] = microblocks.swizzled(jnp.hstack(spans))[0]

    def opaque(self, x: Array) -> Array:
        """Return `x`, and keep XLA from merging the arithmetic on either side."""
        return lax.optimization_barrier(x)

    def iota(self, width: int, axis: int) -> Array:
        return lax.broadcasted_iota(jnp.uint32, (THREADS, width), axis)

    def at_random(self, y: Array, noise: Array) -> Array:
        return at_random(y, noise)

    def copying_out(self, made: Sequence[Any], results: Sequence[Any]) -> Any:
        """Do as `Frame.copying_out`, with what `tile` has returned."""
        for tile, result in zip(made, results, strict=True):
            result[...] = tile
        return contextlib.nullcontext()


def at_random(y: Array, noise: Array) -> Array:
    """Round to a multiple of E2M1's spacing, up or down, so that the mean over `noise` is `y`.

    Below 1 the spacing is that from 1 to 2, so such values are rounded there.
    """
    lift = jnp.where(jnp.abs(y) < 1, 1.0, 0.0)
    return jnp.copysign(_carried(jnp.abs(y) + lift, noise) - lift, y)


def at_random_by_subnormals(y: Any, noise: Any) -> Any:
    """Do as `at_random` in fewer steps. XLA on a CPU cannot, since it flushes subnormals to zero.

    This scale makes float32's subnormals begin where E2M1's do.
    """
    return _carried(y * 2.0**-126, noise) * 2.0**126


def _carried(y: Any, noise: Any) -> Any:
    """Add the top of the uint32 `noise` to the bits that E2M1 lacks, and then drop those."""
    bits = y.view(np.uint32) + (noise >> 32 - _DROPPED)
    return (bits & np.uint32(2**32 - 2**_DROPPED)).view(np.float32)


class _MosaicLines(Lines):
    """The same on a GPU, where dealing and merging only rename a thread's registers."""

    def tile(self, fragments: Sequence[tiles.Fragment], ref: Any, *, held: bool) -> Any:
        for x in () if held else fragments:
            ref[x.band, x.strip] = x.values.astype(ref.dtype)
        return ref

    def read(self, tile: Any, way: Way, start: int, block: int) -> Dealt:
        span = pl.ds(start, SPAN)
        ref, layout = tile.at[:, span], _by_line(_widest(tile.dtype))
        if way == "columns":
            ref, layout = tile.at[span], _layout((1, THREADS), (32,), (1,))
        return _dealt(compat.load_tile(ref, layout).astype(jnp.float32), layout, block)

    def merged(self, values: Dealt, dtype: Any = jnp.float32) -> Array:
        block, count = len(values), values[0].shape[1]
        order = [at % block * count + at // block for at in range(SPAN)]
        layouts = _by_line(count), _by_line(_widest(dtype))
        return compat.regrouped(values, order, (THREADS, SPAN), *layouts)

    def rewrite(self, tile: Any, start: int, rows: Dealt) -> Any:
        tile[:, pl.ds(start, SPAN)] = self.merged(rows, tile.dtype).astype(tile.dtype)
        return tile

    def to_fp4(self, values: Dealt) -> Array:
        packed = _described(SPAN // 2, jnp.uint8)
        return compat.ptx_of_words([_PACK], 8, self.merged(values), _by_line(4), packed)

    def from_fp4(self, packed: Array, block: int) -> Dealt:
        halves = _described(SPAN, jnp.float16)
        found = compat.ptx_of_words(_UNPACK, 1, packed, _by_line(_widest(jnp.uint8)), halves)
        return _dealt(found.astype(jnp.float32), halves.layout, block)

    def write_scales(self, ref: Any, spans: Sequence[Array]) -> None:
        # A warp's 32 lines are the 32 rows, and each warp has four of the 16 columns.
        run = microblocks.RUN
        layouts = _by_line(spans[0].shape[1]), _layout((32, 16), (32, run))
        for at in range(ref.shape[0]):
            own = compat.regrouped(spans, range(at * run, (at + 1) * run), (32, 16), *layouts)
            compat.store_scattered(ref.at[at], own)

    def opaque(self, x: Array) -> Array:
        return x

    def iota(self, width: int, axis: int) -> Array:
        return compat.mosaic_gpu().layout_cast(super().iota(width, axis), _by_line(width))

    def at_random(self, y: Array, noise: Array) -> Array:
        return at_random_by_subnormals(y, noise)

    def copying_out(self, made: Sequence[Any], results: Sequence[Any]) -> Any:
        return self.frame.copying_out(made, results)


def _dealt(x: Array, layout: Any, block: int) -> Dealt:
    shape, places = (THREADS, SPAN // block), (range(at, SPAN, block) for at in range(block))
    return [compat.regrouped([x], own, shape, layout, _by_line(shape[1])) for own in places]


def _by_line(vector: int) -> Any:
    """Return the layout in which thread i holds row i, in registers of so many values."""
    return compat.mosaic_gpu().Layout.TCGEN05_TMEM_NATIVE(vector)


def _layout(*tiles: tuple[int, ...]) -> Any:
    """Return a layout of nested tiles, whose last three axes are warps, lanes and a register."""
    gpu = compat.mosaic_gpu()
    return gpu.Layout.TILED(gpu.Tiling(tiles), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def _widest(dtype: Any) -> int:
    """Count the values in a thread's widest load or store."""
    return 16 // jnp.dtype(dtype).itemsize


def _described(width: int, dtype: Any) -> Any:
    layout = _by_line(_widest(dtype))
    return compat.mosaic_gpu().ShapeDtypeStruct((THREADS, width), jnp.dtype(dtype), layout=layout)
