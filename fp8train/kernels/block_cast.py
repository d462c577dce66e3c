"""Casts a matrix to E4M3 with a scale for each 128 values, along its rows, its columns or both.

A block holds a tile of 128 x 128 in shared memory, so each value is read once for both scales and
both casts. The copy whose scales run along the columns is written transposed, as a GEMM reads it.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fp8train.kernels import tiles
from fp8train.kernels.frames import Frame, frame_for
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.rounding import losses, magnitude, scaled, sized
from fp8train.kernels.tile_sample import TileSample
from fp8train.numerics.blocks import BLOCK, exponent_for, power_of_two
from fp8train.numerics.formats import E4M3
from fp8train.numerics.observation import Summary
from fp8train.numerics.quantize import quantize

Way = Literal["rows", "columns"]
"""Along which a scale's 128 values lie."""

BOTH: tuple[Way, ...] = ("rows", "columns")
_REDUCED = {"rows": 1, "columns": 0}


class Blocks(NamedTuple):
    """A matrix in E4M3, with the axis last that a GEMM contracts."""

    values: jax.Array  # kept x contracted
    scale_inv: jax.Array  # contracted / 128 x kept


class BlockCast(NamedTuple):
    """What a cast gives."""

    copies: tuple[Blocks, ...]  # one for each way
    seen: jax.Array  # for each 128 rows: amax, overflows, underflows and the sum of the exponents

    def summary(self) -> Summary:
        """What was measured of each 128 rows. A value counts once for each copy."""
        amax, overflows, underflows, exponents = self.seen
        count = len(self.copies) * self.copies[0].values.size / len(amax)
        return Summary(amax, overflows, underflows, jnp.full_like(amax, count), BLOCK * exponents)


def reference(x: jax.Array, ways: tuple[Way, ...]) -> BlockCast:
    """The cast of the matrix `x`, in plain JAX."""
    x = lax.optimization_barrier(x)  # XLA would otherwise skip the rounding to its type.
    squares = x.astype(jnp.float32).reshape(len(x) // BLOCK, BLOCK, -1, BLOCK)
    copies, sums = [], jnp.zeros((3, len(squares)))
    for way in ways:
        exponents = exponent_for(magnitude(squares).max(1 + 2 * _REDUCED[way], keepdims=True), E4M3)
        scales, inverses = power_of_two(exponents), power_of_two(-exponents)
        values = quantize(squares, scales, E4M3).reshape(x.shape)
        by_rows = Blocks(values, inverses.reshape(len(x), -1).T)
        copies.append(
            by_rows if way == "rows" else Blocks(values.T, inverses.reshape(len(squares), -1))
        )
        terms = (*losses(squares, scales, E4M3), exponents.astype(jnp.float32))
        sums += jnp.stack([term.sum((1, 2, 3)) for term in terms])
    return BlockCast(tuple(copies), jnp.vstack([magnitude(squares).max((1, 2, 3)), sums]))


def cast_blocks(source: tiles.TileSource, ways: tuple[Way, ...], interpret: Any) -> BlockCast:
    """The cast of the source's matrix, whose tiles must be square."""
    cut, frame = source.cut(), frame_for(interpret)
    assert cut.across == BLOCK
    shape, sample = (cut.height, cut.parts * cut.width), TileSample(cut.grid)

    def body(*refs: Any, parked: Any = None, spare: Any = None, vectors: Any = None) -> None:
        *arrays, statistics = refs
        inputs, outs = arrays[: -2 * len(ways)], arrays[-2 * len(ways) :]
        firsts, arrived = parked or ([], None)
        others, staged = ([], []) if spare is None else spare
        pieces = list(source.pieces(frame, inputs, ([*firsts, *others], arrived)))
        copies: list[_Copy] = []
        for part in range(cut.parts):
            rows, columns = tiles.own_rows(frame), tiles.own_columns(frame, cut, part)
            places = {"rows": (rows, columns), "columns": (columns, rows)}
            results = [ref.at[places[way]] for way, ref in zip(ways, outs[::2], strict=True)]
            own = [piece for piece in pieces if piece.part == part]
            for way, into, scales in zip(ways, staged or results, outs[1::2], strict=True):
                kept, contracted = places[way]
                copies.append(copy := _Copy(frame, own, way, vectors and vectors[len(copies)]))
                scales[lax.div(contracted.start, BLOCK), kept] = power_of_two(-copy.exponents)
                copy.write(into)
            with frame.sending(staged or results, results):
                if part == cut.parts - 1:
                    _record(frame, sample, statistics, copies)

    # Once the values lie in the first fetched tiles, the copies may take the others' room.
    fetched = cut.tiles(frame)
    staged = [frame.shared((BLOCK, BLOCK), E4M3.dtype, cut.strip) for _ in ways]
    results: list[Any] = []
    for kept, contracted in (shape if way == "rows" else shape[::-1] for way in ways):
        results += [((kept, contracted), E4M3.dtype), ((contracted // BLOCK, kept), "float32")]
    *found, seen = frame.launch(
        body,
        source.arrays(),
        [*results, sample.result(more=1)],
        cut.grid,
        f"{source.name}_in_blocks",
        cut.pace(sample.share),
        parked=(fetched[: cut.parts], frame.arrivals(len(fetched))),
        spare=frame.overlaid(fetched[cut.parts :], staged),
        vectors=frame.vectors(cut.parts * len(ways)),
    )
    return BlockCast(tuple(map(Blocks, found[::2], found[1::2])), sample.by_row(seen))


class _Copy:
    """Inside the kernel: one way of casting a tile. Each thread works out one of its scales."""

    def __init__(self, frame: Frame, pieces: list[tiles.Piece], way: Way, vector: Any) -> None:
        self._frame, self._pieces, self._axis = frame, pieces, 1 - _REDUCED[way]
        runs = itertools.groupby(sorted(pieces, key=self._start), self._start)
        sizes = ([sized(piece.again(), frame.interpret) for piece in run] for _, run in runs)
        largest = (functools.reduce(jnp.maximum, some).max(_REDUCED[way]) for some in sizes)
        amaxes = [amax.astype(jnp.float32) for amax in largest]
        self.amax = frame.gathered(amaxes, vector)
        self.exponents = exponent_for(self.amax, E4M3)
        self._multipliers = frame.published(power_of_two(self.exponents), vector)

    def pairs(self) -> Iterator[tuple[jax.Array, jax.Array]]:
        """Load each piece, with its multipliers."""
        for piece in self._pieces:
            x, run = piece.again(), self._multipliers(piece[self._axis], self._axis)
            yield x, self._frame.spread(run, self._axis, x.shape)

    def write(self, into: Any) -> None:
        for (band, strip, *_), pair in zip(self._pieces, self.pairs(), strict=True):
            if self._axis:
                self._frame.store_transposed(into.at[strip, band], scaled(*pair))
            else:
                into[band, strip] = self._frame.narrowed(scaled(*pair), E4M3.dtype)

    def _start(self, piece: tiles.Piece) -> int:
        return (piece.strip if self._axis else piece.band).start


def _record(frame: Frame, sample: TileSample, statistics: Any, copies: list[_Copy]) -> None:
    """Inside the kernel: write the tile's part of `seen`. Only an infinity or a NaN overflows."""
    amax = functools.reduce(jnp.maximum, (copy.amax for copy in copies)).max()
    exponents = functools.reduce(jnp.add, (copy.exponents for copy in copies))
    statistics[3, frame.place(0), frame.place(1)] = exponents.astype(jnp.float32).sum()
    pairs = itertools.chain.from_iterable(copy.pairs() for copy in copies)
    sample.record(frame, statistics, amax, ~(amax < jnp.inf), pairs, E4M3)


def block_kernel(
    name: str, plain: Callable[..., jax.Array], source: Callable[..., tiles.TileSource]
) -> Kernel:
    """A kernel that casts the matrix which `plain` makes, and `source` describes, in its `ways`."""

    def fast(*arrays: Any, ways: tuple[Way, ...], interpret: Any, **options: Any) -> BlockCast:
        return cast_blocks(source(*arrays, **options), ways, interpret)

    def slow(*arrays: Any, ways: tuple[Way, ...], **options: Any) -> BlockCast:
        return reference(plain(*arrays, **options), ways)

    return Kernel(f"{name} in blocks", fast, slow, meaning=_meaning)


def _meaning(found: BlockCast) -> list[jax.Array]:
    """The values under their scales, since a prologue's last bit may tip a scale into the next.

    The underflows are left out, since they are estimated.
    """
    copies = [_restored(values, scale_inv.T) for values, scale_inv in found.copies]
    return [*copies, *(found.seen[row] for row in (0, 1, 3))]


def _restored(values: jax.Array, scale_inv: jax.Array) -> jax.Array:
    return values.astype(jnp.float32) * jnp.repeat(scale_inv, BLOCK, axis=1)


RECAST = block_kernel(
    "recast",
    _restored,
    lambda values, scale_inv: tiles.Elementwise(
        "recast",
        lambda _, x, inverse: [x.astype(jnp.float32) * inverse],
        values,
        by_row=[scale_inv.T],
        cheap=True,
    ),
)
"""Casts a matrix that is in E4M3 already, given a column of scales for each 128 of its columns."""
