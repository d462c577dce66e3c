"""Casts a matrix to FP8 tile by tile, and writes it both as it lies and transposed.

An FP8 GEMM reads each operand along its contracted axis, so every tensor is needed both ways.
A block copies its tiles into shared memory, transposes in registers, and copies the results out.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from fp8train.kernels.frames import THREADS, Frame, frame_for
from fp8train.kernels.pace import Pace
from fp8train.kernels.rounding import Cast, magnitude, overflowed, scaled, sized
from fp8train.kernels.tile_sample import TileSample
from fp8train.numerics.formats import Format

HEIGHT, WIDTH = 128, 128
_STRIP = 64  # columns in registers at one time
_BAND = 64  # rows in registers at one time: those of a tensor core's layout


class Piece(NamedTuple):
    """Inside a kernel: some of a block's values, rounded as if they had been stored."""

    band: Any
    strip: Any
    part: int
    values: jax.Array
    again: Callable[[], jax.Array]  # loads them, so that no register need hold them meanwhile


class Cut(NamedTuple):
    """How a result is shared out. A block makes the same tile of each of its parts."""

    height: int
    width: int  # of one part
    parts: int  # which lie side by side
    across: int  # a tile's columns
    strip: int  # those of them that registers hold at one time
    fetched: Sequence[Any]  # the types of the tiles that a block reads

    @property
    def grid(self) -> tuple[int, int]:
        return self.height // HEIGHT, self.width // self.across

    def tiles(self, frame: Frame) -> list[Any]:
        """Scratch for the tiles that a block reads."""
        return [frame.shared((HEIGHT, self.across), dtype, self.strip) for dtype in self.fetched]

    def pace(self, taken: float = 1) -> Pace:
        threads = THREADS * math.prod(self.grid)
        return Pace(threads, self.height * self.width * self.parts, taken)


class TileSource(Protocol):
    """What a tile kernel casts."""

    @property
    def name(self) -> str:
        """How the kernel's name starts, in `verify` and in a profile."""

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
    """A `TileSource` whose `produce` takes the frame, and tiles of the arrays in this order."""

    name: str
    produce: Callable[..., Sequence[jax.Array]]  # gives each part of the result
    matrix: jax.Array
    parts: int = 1  # matrices that lie side by side in it
    beside: Sequence[jax.Array] = ()  # further ones, each shaped like a part
    by_row: Sequence[jax.Array] = ()  # float32 vectors; or matrices, with one for each column tile
    by_column: Sequence[jax.Array] = ()
    results: int = 1
    square: bool = False  # whether a block must make whole tiles of `HEIGHT` by `WIDTH`
    cheap: bool = False  # whether `produce` is quicker to repeat than its result is to store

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
        rows, column = own_rows(frame), frame.place(1)
        tiles = frame.fetch([x.at[rows, own_columns(frame, cut, n)] for x, n in places], scratch)

        def make(band: Any, strip: Any) -> Sequence[jax.Array]:
            columns = pl.ds(column * cut.across + strip.start, _STRIP)
            spans = [(0, pl.ds(rows.start + band.start, _BAND))] * len(self.by_row)
            spans += [(1, columns)] * len(self.by_column)
            operands = [frame.load(tile.at[band, strip]) for tile in tiles]
            for ref, (axis, span) in zip(refs[matrices:], spans, strict=True):
                vector = frame.load_vector(ref.at[*[column] * (ref.ndim - 1), span], axis)
                operands.append(frame.spread(vector, axis, (_BAND, _STRIP)))
            return self.produce(frame, *operands)

        def again(at: tuple[Any, Any], part: int, x: jax.Array) -> Callable[[], jax.Array]:
            return (lambda: make(*at)[part]) if self.cheap else frame.parked(x, tiles[part].at[at])

        strips = [pl.ds(left, _STRIP) for left in range(0, cut.across, _STRIP)]
        for at in itertools.product(bands(), strips):
            for part, x in enumerate(make(*at)):
                yield Piece(at[0], at[1], part, x, again(at, part, x))


def cast_tiles(source: TileSource, scale: jax.Array | None, fmt: Format, interpret: Any) -> Any:
    """A `Cast` of the source's matrix; or with no scale, its amax."""
    cut, frame = source.cut(), frame_for(interpret)
    if scale is None:
        return _amax_of_tiles(source, frame)
    total, tile, sample = cut.parts * cut.width, (HEIGHT, cut.across), TileSample(cut.grid)

    def body(*refs: Any, fetched: Any = None, staged: Any = None) -> None:
        *inputs, scale_ref, out, out_t, statistics = refs
        multiplier, rows = scale_ref[0], own_rows(frame)
        parts = [own_columns(frame, cut, part) for part in range(cut.parts)]
        results = [ref for part in parts for ref in (out.at[rows, part], out_t.at[part, rows])]
        staged = staged or results
        pieces, by_row = [], []
        for piece in source.pieces(frame, inputs, fetched):
            y, at = scaled(piece.values, multiplier), (piece.band, piece.strip)
            staged[2 * piece.part][at] = frame.narrowed(y, fmt.dtype)
            frame.store_transposed(staged[2 * piece.part + 1].at[at[::-1]], y)
            pieces.append(piece)
            by_row.append(sized(piece.values, frame.interpret).max(axis=1))
        with frame.sending(staged, results):
            amax = _largest(by_row)
            pairs = ((piece.again(), multiplier) for piece in pieces)
            sample.record(frame, statistics, amax, overflowed(amax * multiplier, fmt), pairs, fmt)

    staged = [frame.shared(tile, fmt.dtype, cut.strip), frame.shared(tile[::-1], fmt.dtype, _BAND)]
    values, transposed, seen = frame.launch(
        body,
        (*source.arrays(), scale.reshape(1)),
        [((cut.height, total), fmt.dtype), ((total, cut.height), fmt.dtype), sample.result()],
        cut.grid,
        f"{source.name}_both_ways",
        cut.pace(sample.share),
        fetched=frame.landing(cut.tiles(frame)),
        staged=staged * cut.parts,
    )
    by_row = sample.by_row(seen)
    return Cast(values, by_row[0].max(), by_row[1:].sum(1), transposed)


def _amax_of_tiles(source: TileSource, frame: Frame) -> jax.Array:
    cut, name = source.cut(), f"{source.name}_amax"

    def body(*refs: Any, fetched: Any = None) -> None:
        pieces = source.pieces(frame, refs[:-1], fetched)
        by_row = [sized(piece.values, frame.interpret).max(axis=1) for piece in pieces]
        refs[-1][frame.place(0), frame.place(1)] = _largest(by_row)

    results, fetched = [(cut.grid, "float32")], frame.landing(cut.tiles(frame))
    found = frame.launch(
        body, source.arrays(), results, cut.grid, name, cut.pace(), fetched=fetched
    )
    return magnitude(found[0]).max()


def _largest(by_row: list[jax.Array]) -> jax.Array:
    """The largest of all these numbers, in float32; or NaN."""
    return functools.reduce(jnp.maximum, by_row).astype(jnp.float32).max()


def own_columns(frame: Frame, cut: Cut, part: int) -> Any:
    """Of the whole matrix: those of this block's tile in one of its parts."""
    return pl.ds(part * cut.width + frame.place(1) * cut.across, cut.across)
