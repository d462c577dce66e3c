"""Casts a matrix to FP8 tile by tile, and writes it both as it lies and transposed.

An FP8 GEMM reads each operand along its contracted axis, so every tensor is needed both ways.
A thread block copies its tiles into shared memory, transposes in registers, and copies the results
out. Registers hold one fragment of a tile at a time: a band of its rows by a strip of its columns.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fp8train.kernels.frames import THREADS, Frame, Launch, ShapeDtype, frame_for
from fp8train.kernels.kernel import Pace
from fp8train.kernels.rounding import Cast, magnitude, out_of_range, scaled
from fp8train.numerics.formats import Format
from fp8train.numerics.observation import OVERFLOW_SLACK

HEIGHT, WIDTH = 128, 128
_BAND, _STRIP = 64, 64  # The tensor cores' layout has 64 rows.
_LONGEST_STRIDE, _FEWEST_TILES = 16, 64  # A tensor with no more tiles is counted whole.


class Fragment(NamedTuple):
    """The values of a tile that are in registers, rounded as if they had been stored."""

    band: Any
    strip: Any
    part: int
    values: Array
    reload: Callable[[], Array]  # so that no register need hold them until their next use


class TileGrid(NamedTuple):
    """Shares a result out to thread blocks. Each makes the same tile of every part."""

    height: int
    width: int  # of one part
    parts: int  # matrices that lie side by side in the result
    tile_width: int
    strip: int  # the width of a fragment
    fetched: Sequence[Any]  # the dtypes of the tiles that a thread block reads

    @property
    def shape(self) -> tuple[int, int]:
        return self.height // HEIGHT, self.width // self.tile_width

    def scratch(self, frame: Frame) -> tuple[list[Any], Any]:
        """Declare shared memory for the tiles that a thread block reads, and their barrier."""
        tiles = [frame.shared((HEIGHT, self.tile_width), x, self.strip) for x in self.fetched]
        return tiles, frame.barrier(num_arrivals=len(tiles))

    def launch(self, name: str, taken: float = 1) -> Launch:
        elements = self.height * self.width * self.parts
        return Launch(name, self.shape, Pace(THREADS * math.prod(self.shape), elements, taken))

    def own_columns(self, frame: Frame, part: int) -> Any:
        """Return the result's columns that this thread block's tile covers in one part."""
        return pl.ds(part * self.width + frame.block_index(1) * self.tile_width, self.tile_width)


class TileSource(NamedTuple):
    """A matrix that a kernel computes from `arrays` as it casts, and never stores."""

    name: str  # how the kernel's name starts, in `verify` and in a profile
    arrays: Sequence[Array]
    grid: TileGrid
    # Runs in the kernel, given references to the arrays and the grid's scratch.
    fragments: Callable[[Frame, TileGrid, Sequence[Any], Any], Iterator[Fragment]]
    held: bool = True  # whether each part then lies in the fetched tile of its own index


def fits(height: int, width: int) -> bool:
    return height % HEIGHT == 0 and width % WIDTH == 0


def bands() -> list[Any]:
    return [pl.ds(top, _BAND) for top in range(0, HEIGHT, _BAND)]


def nth(index: Any, size: int) -> Any:
    """Return the slice of a tile with this index, among tiles of this size."""
    return pl.ds(index * size, size)


def own_rows(frame: Frame, band: Any = None) -> Any:
    """Return the matrix's rows that this thread block covers, or that one of its bands does."""
    band = band or pl.ds(0, HEIGHT)
    return pl.ds(frame.block_index(0) * HEIGHT + band.start, band.size)


def elementwise(
    name: str,
    produce: Callable[..., Sequence[Array]],
    matrix: Array,
    parts: int = 1,  # operands that lie side by side in `matrix`
    beside: Sequence[Array] = (),  # further operands, each shaped like one of those
    by_row: Sequence[Array] = (),  # float32 vectors; or matrices, with one for each column of tiles
    by_column: Sequence[Array] = (),
    results: int = 1,
    cheap: bool = False,  # whether `produce` is quicker to repeat than its result is to store
) -> TileSource:
    """Describe a matrix that is computed element by element from other arrays.

    `produce` takes the frame and a fragment of each array, in the order of these arguments. It
    returns a fragment of each of the `results`, which lie side by side.
    """

    def fragments(frame: Frame, grid: TileGrid, refs: Any, scratch: Any) -> Iterator[Fragment]:
        matrices = 1 + len(beside)
        operands = [(refs[0], part) for part in range(parts)] + [(x, 0) for x in refs[1:matrices]]
        rows, column = own_rows(frame), frame.block_index(1)
        tiles = frame.fetch([x.at[rows, grid.own_columns(frame, n)] for x, n in operands], scratch)

        def make(band: Any, strip: Any) -> Sequence[Array]:
            columns = pl.ds(column * grid.tile_width + strip.start, _STRIP)
            spans = [(0, pl.ds(rows.start + band.start, _BAND))] * len(by_row)
            spans += [(1, columns)] * len(by_column)
            loaded = [frame.load(tile.at[band, strip]) for tile in tiles]
            for ref, (axis, span) in zip(refs[matrices:], spans, strict=True):
                vector = frame.load_vector(ref.at[*[column] * (ref.ndim - 1), span], axis)
                loaded.append(frame.broadcast(vector, axis, (_BAND, _STRIP)))
            return produce(frame, *loaded)

        def reloader(at: tuple[Any, Any], part: int, x: Array) -> Callable[[], Array]:
            return (lambda: make(*at)[part]) if cheap else frame.stash(x, tiles[part].at[at])

        strips = [pl.ds(left, _STRIP) for left in range(0, grid.tile_width, _STRIP)]
        for at in itertools.product(bands(), strips):
            for part, x in enumerate(make(*at)):
                yield Fragment(at[0], at[1], part, x, reloader(at, part, x))

    fetched = [matrix.dtype] * parts + [x.dtype for x in beside]
    grid = TileGrid(len(matrix), matrix.shape[1] // parts, results, WIDTH, _STRIP, fetched)
    return TileSource(name, (matrix, *beside, *by_row, *by_column), grid, fragments)


@dataclass(frozen=True)
class TileSample:
    """The tiles on every few diagonals of a grid, so that no row or column of tiles is favoured.

    Counting costs nearly as many instructions as casting. So a tile's underflows are counted only
    if it is in the sample, and its overflows only if its amax shows that it has some. The amax and
    the count of overflows are exact.
    """

    grid: tuple[int, int]

    @property
    def stride(self) -> int:
        rows, columns = self.grid
        return max(min(rows * columns // _FEWEST_TILES, rows, columns, _LONGEST_STRIDE), 1)

    @property
    def share(self) -> float:
        return float(self._chosen().mean())

    def result(self, more: int = 0) -> ShapeDtype:
        """Describe the array of each tile's amax, overflows, underflows, and `more` sums."""
        return (3 + more, *self.grid), "float32"

    def record(
        self,
        frame: Frame,
        statistics: Any,
        amax: Array,
        overflows: Array,
        pairs: Iterator[tuple[Array, Array]],
        fmt: Format,
    ) -> None:
        """Write this tile's entries, in the kernel. `overflows` says whether it has any.

        `pairs` yields each fragment with its multiplier. Only a tile that counts loads them.
        """
        at = (frame.block_index(0), frame.block_index(1))
        sampled = lax.rem(at[0] + at[1], self.stride) == 0
        for place, value in enumerate((amax, 0.0, 0.0)):
            statistics[place, *at] = value

        @pl.when(sampled | overflows)
        def _() -> None:
            found = (out_of_range(x, multiplier, fmt) for x, multiplier in pairs)
            # Each fragment is summed whole, or the compiler would hold all in registers at once.
            sums = [[count.sum(axis=1).sum() for count in pair] for pair in found]
            over, under = (sum(counts[1:], counts[0]) for counts in zip(*sums, strict=True))
            statistics[1, *at] = over
            statistics[2, *at] = jnp.where(sampled, under, 0.0)

    def by_row(self, statistics: Array) -> Array:
        """Reduce the statistics over each row of tiles, and scale its sampled underflows up."""
        sums = statistics[1:].sum(2).at[1].divide(np.float32(self._chosen().mean(1)))
        return jnp.vstack([magnitude(statistics[0]).max(1), sums])

    def _chosen(self) -> np.ndarray:
        return np.indices(self.grid).sum(0) % self.stride == 0


def cast_tiles(source: TileSource, scale: Array | None, fmt: Format, interpret: Any) -> Any:
    """Return a `Cast` of the source's matrix; or with no scale, its amax."""
    grid, frame = source.grid, frame_for(interpret)
    if grid.parts > 1:  # Shared memory must hold two thread blocks: one copies while one computes.
        grid = grid._replace(tile_width=grid.strip)
    if scale is None:
        return _amax_of_tiles(source, grid, frame)
    total, tile, sample = grid.parts * grid.width, (HEIGHT, grid.tile_width), TileSample(grid.shape)

    def body(*refs: Any, fetched: Any = None, staged: Any = None) -> None:
        *inputs, scale_ref, out, out_t, statistics = refs
        multiplier, rows = scale_ref[0], own_rows(frame)
        parts = [grid.own_columns(frame, part) for part in range(grid.parts)]
        results = [ref for part in parts for ref in (out.at[rows, part], out_t.at[part, rows])]
        staged = staged or results
        fragments, by_row = [], []
        for x in source.fragments(frame, grid, inputs, fetched):
            y = scaled(x.values, multiplier)
            staged[2 * x.part][x.band, x.strip] = frame.to_fp8(y, fmt.dtype)
            frame.store_transposed(staged[2 * x.part + 1].at[x.strip, x.band], y)
            fragments.append(x)
            by_row.append(frame.abs(x.values).max(axis=1))
        with frame.copying_out(staged, results):
            amax = largest(by_row)
            overflows = ~(jnp.abs(amax * multiplier) <= fmt.largest * OVERFLOW_SLACK)  # or is NaN
            pairs = ((x.reload(), multiplier) for x in fragments)
            sample.record(frame, statistics, amax, overflows, pairs, fmt)

    staged = [frame.shared(tile, fmt.dtype, grid.strip), frame.shared(tile[::-1], fmt.dtype, _BAND)]
    values, transposed, statistics = frame.launch(
        grid.launch(f"{source.name}_both_ways", sample.share),
        body,
        (*source.arrays, scale.reshape(1)),
        [((grid.height, total), fmt.dtype), ((total, grid.height), fmt.dtype), sample.result()],
        fetched=grid.scratch(frame),
        staged=staged * grid.parts,
    )
    by_row = sample.by_row(statistics)
    return Cast(values, by_row[0].max(), by_row[1:].sum(1), transposed)


def _amax_of_tiles(source: TileSource, grid: TileGrid, frame: Frame) -> Array:
    def body(*refs: Any, fetched: Any = None) -> None:
        fragments = source.fragments(frame, grid, refs[:-1], fetched)
        by_row = [frame.abs(x.values).max(axis=1) for x in fragments]
        refs[-1][frame.block_index(0), frame.block_index(1)] = largest(by_row)

    launch, results = grid.launch(f"{source.name}_amax"), [(grid.shape, "float32")]
    (by_tile,) = frame.launch(launch, body, source.arrays, results, fetched=grid.scratch(frame))
    return magnitude(by_tile).max()


def largest(by_row: list[Array]) -> Array:
    """Return a tile's amax, given that of each row of each fragment."""
    return functools.reduce(jnp.maximum, by_row).astype(jnp.float32).max()
