"""Casts a matrix to FP8 tile by tile, and writes it both as it lies and transposed.

An FP8 GEMM reads each operand along its contracted axis, so every tensor is needed both ways.
A block copies its tiles into shared memory, transposes in registers, and copies the results out.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from fp8train.kernels.frames import Frame, frame_for
from fp8train.kernels.rounding import Cast, Tally, magnitude, saturate
from fp8train.numerics.formats import Format

HEIGHT, WIDTH = 128, 128
_STRIP = 64  # columns in registers at one time
_BAND = 64  # rows in registers at one time: those of a tensor core's layout

Piece = tuple[Any, Any, Sequence[jax.Array]]
"""A band and a strip of a block's tile, and each part's float32 values there."""


class Cut(NamedTuple):
    """How a result is shared out. A block makes the same tile of each of its parts."""

    height: int
    width: int  # of one part
    parts: int  # which lie side by side
    across: int  # a tile's columns
    strip: int  # those of them that registers hold at one time
    fetched: Sequence[Any]  # the types of the tiles that a block reads


class TileSource(Protocol):
    """What a tile kernel casts."""

    def arrays(self) -> Sequence[jax.Array]: ...

    def cut(self) -> Cut: ...

    def pieces(self, frame: Frame, refs: Sequence[Any], scratch: Any) -> Iterator[Piece]:
        """Inside the kernel, given references to the arrays."""


def fits(height: int, width: int) -> bool:
    return height % HEIGHT == 0 and width % WIDTH == 0


def bands() -> list[Any]:
    return [pl.ds(top, _BAND) for top in range(0, HEIGHT, _BAND)]


def own_rows(frame: Frame, band: Any = None) -> Any:
    """Of the whole matrix: this block's, or those of one of its bands."""
    band = band or pl.ds(0, HEIGHT)
    return pl.ds(frame.place(0) * HEIGHT + band.start, band.size)


@dataclass(frozen=True)
class Elementwise:
    """A `TileSource` whose `produce` takes float32 tiles of the arrays, in this order."""

    produce: Callable[..., Sequence[jax.Array]]  # gives each part of the result
    matrix: jax.Array
    parts: int = 1  # matrices that lie side by side in it
    beside: Sequence[jax.Array] = ()  # further ones, each shaped like a part
    by_row: Sequence[jax.Array] = ()  # float32 vectors; or matrices, with one for each column tile
    by_column: Sequence[jax.Array] = ()
    results: int = 1
    square: bool = False  # whether a block must make whole tiles of `HEIGHT` by `WIDTH`

    def arrays(self) -> Sequence[jax.Array]:
        return self.matrix, *self.beside, *self.by_row, *self.by_column

    def cut(self) -> Cut:
        # Shared memory must hold two blocks or more, so that one moves data while one computes.
        across = WIDTH if self.results == 1 or self.square else _STRIP
        height, width = len(self.matrix), self.matrix.shape[1] // self.parts
        fetched = [self.matrix.dtype] * self.parts + [x.dtype for x in self.beside]
        return Cut(height, width, self.results, across, _STRIP, fetched)

    def pieces(self, frame: Frame, refs: Sequence[Any], scratch: Any) -> Iterator[Piece]:
        cut, matrices = self.cut(), 1 + len(self.beside)
        places = [(refs[0], part) for part in range(self.parts)]
        places += [(ref, 0) for ref in refs[1:matrices]]
        rows = own_rows(frame)
        tiles = frame.fetch([x.at[rows, own_columns(frame, cut, n)] for x, n in places], scratch)
        for band, left in itertools.product(bands(), range(0, cut.across, _STRIP)):
            strip, columns = pl.ds(left, _STRIP), pl.ds(frame.place(1) * cut.across + left, _STRIP)
            spans = [(0, own_rows(frame, band))] * len(self.by_row)
            spans += [(1, columns)] * len(self.by_column)
            operands = [frame.load(tile.at[band, strip]).astype(jnp.float32) for tile in tiles]
            for ref, (axis, span) in zip(refs[matrices:], spans, strict=True):
                vector = frame.load_vector(ref.at[*[frame.place(1)] * (ref.ndim - 1), span], axis)
                operands.append(frame.spread(vector, axis, (_BAND, _STRIP)))
            yield band, strip, self.produce(*operands)


def cast_tiles(source: TileSource, scale: jax.Array | None, fmt: Format, interpret: Any) -> Any:
    """A `Cast` of the source's matrix; or with no scale, its amax."""
    cut = source.cut()
    grid, total = (cut.height // HEIGHT, cut.width // cut.across), cut.parts * cut.width
    frame, tile = frame_for(interpret), (HEIGHT, cut.across)
    fetched = frame.landing([frame.shared(tile, dtype, cut.strip) for dtype in cut.fetched])

    def fused_amax(*refs: Any, fetched: Any = None) -> None:
        *inputs, out = refs
        pieces = source.pieces(frame, inputs, fetched)
        by_row = (magnitude(y).max(axis=1) for *_, ys in pieces for y in ys)
        out[frame.place(0), frame.place(1)] = functools.reduce(jnp.maximum, by_row).max()

    def fused_cast_transpose(*refs: Any, fetched: Any = None, staged: Any = None) -> None:
        *inputs, scale_ref, out, out_t, statistics = refs
        multiplier, tally, rows = scale_ref[0], None, own_rows(frame)
        parts = [own_columns(frame, cut, part) for part in range(cut.parts)]
        results = [ref for part in parts for ref in (out.at[rows, part], out_t.at[part, rows])]
        staged = staged or results
        for band, strip, ys in source.pieces(frame, inputs, fetched):
            for y, straight, transposed in zip(ys, staged[::2], staged[1::2], strict=True):
                scaled = saturate(y, multiplier, fmt)
                straight[band, strip] = scaled.astype(fmt.dtype)
                frame.store_transposed(transposed.at[strip, band], scaled)
                tally = Tally.of(y, multiplier, fmt).reduce(axis=1).merge(tally)
        assert tally
        with frame.sending(staged, results):
            for place, count in enumerate(tally.reduce()):
                statistics[place, frame.place(0), frame.place(1)] = count

    if scale is None:
        found = frame.launch(
            fused_amax, source.arrays(), [(grid, "float32")], grid, fetched=fetched
        )
        return found[0].max()
    staged = [frame.shared(tile, fmt.dtype, cut.strip), frame.shared(tile[::-1], fmt.dtype, _BAND)]
    values, transposed, seen = frame.launch(
        fused_cast_transpose,
        (*source.arrays(), scale.reshape(1)),
        [((cut.height, total), fmt.dtype), ((total, cut.height), fmt.dtype), ((3, *grid), "f4")],
        grid,
        fetched=fetched,
        staged=staged * cut.parts,
    )
    return Cast(values, seen[0].max(), seen[1:].sum((1, 2)), transposed)


def own_columns(frame: Frame, cut: Cut, part: int) -> Any:
    """Of the whole matrix: those of this block's tile in one of its parts."""
    return pl.ds(part * cut.width + frame.place(1) * cut.across, cut.across)
