"""Casts a matrix to E4M3 with a scale for each 128 values, along its rows, its columns or both.

A block holds a tile of 128 x 128 in registers, so each value is read once for both scales and both
casts. The copy whose scales run along the columns is written transposed, as a GEMM reads it.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fp8train.kernels import tiles
from fp8train.kernels.frames import Frame, frame_for
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.rounding import Tally, magnitude, saturate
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
    copies, tally, total = [], None, jnp.zeros(len(squares))
    for way in ways:
        exponents = exponent_for(magnitude(squares).max(1 + 2 * _REDUCED[way], keepdims=True), E4M3)
        scales, inverses = power_of_two(exponents), power_of_two(-exponents)
        values = quantize(squares, scales, E4M3).reshape(x.shape)
        by_rows = Blocks(values, inverses.reshape(len(x), -1).T)
        copies.append(
            by_rows if way == "rows" else Blocks(values.T, inverses.reshape(len(squares), -1))
        )
        tally = Tally.of(squares, scales, E4M3).reduce((1, 2, 3)).merge(tally)
        total += exponents.astype(jnp.float32).sum((1, 2, 3))
    assert tally
    return BlockCast(tuple(copies), jnp.stack([*tally, total]))


def cast_blocks(source: tiles.TileSource, ways: tuple[Way, ...], interpret: Any) -> BlockCast:
    """The cast of the source's matrix, whose tiles must be square."""
    cut, frame, tile = source.cut(), frame_for(interpret), (BLOCK, BLOCK)
    assert cut.across == BLOCK
    grid, shape = (cut.height // BLOCK, cut.width // BLOCK), (cut.height, cut.parts * cut.width)
    narrow = cut.fetched[0] if cut.fetched[0] == jnp.bfloat16 else jnp.float32

    def fused_block_cast(*refs: Any, fetched: Any = None, staged: Any = None) -> None:
        inputs, outs, statistics = (
            refs[: -1 - 2 * len(ways)],
            refs[-1 - 2 * len(ways) : -1],
            refs[-1],
        )
        # A source rounds to its input's type, so this loses nothing and halves the registers.
        held = [
            (*at, [y.astype(narrow) for y in ys])
            for *at, ys in source.pieces(frame, inputs, fetched)
        ]
        rows, totals = tiles.own_rows(frame), []
        for part in range(cut.parts):
            columns = tiles.own_columns(frame, cut, part)
            places = {"rows": (rows, columns), "columns": (columns, rows)}
            results = [ref.at[places[way]] for way, ref in zip(ways, outs[::2], strict=True)]
            pieces = [(band, strip, ys[part]) for band, strip, ys in held]
            for way, into, scales in zip(ways, staged or results, outs[1::2], strict=True):
                kept, contracted = places[way]
                own = scales.at[lax.div(contracted.start, BLOCK), kept]
                totals.append(_cast_tile(frame, pieces, way, into, own))
            with frame.sending(staged or results, results):
                pass
        amax, *sums = zip(*totals, strict=True)
        for place, total in enumerate([functools.reduce(jnp.maximum, amax), *map(sum, sums)]):
            statistics[place, frame.place(0), frame.place(1)] = total

    results: list[Any] = []
    for kept, contracted in (shape if way == "rows" else shape[::-1] for way in ways):
        results += [((kept, contracted), E4M3.dtype), ((contracted // BLOCK, kept), "float32")]
    *found, seen = frame.launch(
        fused_block_cast,
        source.arrays(),
        [*results, ((4, *grid), "float32")],
        grid,
        fetched=frame.landing([frame.shared(tile, dtype, cut.strip) for dtype in cut.fetched]),
        staged=[frame.shared(tile, E4M3.dtype, cut.strip) for _ in ways],
    )
    copies = tuple(map(Blocks, found[::2], found[1::2]))
    return BlockCast(copies, jnp.concatenate([seen[:1].max(2), seen[1:].sum(2)]))


def _cast_tile(frame: Frame, pieces: list[Any], way: Way, into: Any, scales: Any) -> list[Any]:
    """Inside the kernel: write one copy of a tile and its scales. Returns its part of `seen`."""
    reduced, tally, totals = _REDUCED[way], None, []
    for span in {piece[1 - reduced].start: piece[1 - reduced] for piece in pieces}.values():
        own = [
            (*at, y.astype(jnp.float32)) for *at, y in pieces if at[1 - reduced].start == span.start
        ]
        amax = functools.reduce(jnp.maximum, (magnitude(y) for *_, y in own)).max(reduced)
        exponents = exponent_for(amax, E4M3)
        scales[span] = power_of_two(-exponents)
        totals.append(exponents.astype(jnp.float32).sum())
        for band, strip, y in own:
            multiplier = frame.spread(power_of_two(exponents), 1 - reduced, y.shape)
            if way == "rows":
                into[band, strip] = saturate(y, multiplier, E4M3).astype(E4M3.dtype)
            else:
                frame.store_transposed(into.at[strip, band], saturate(y, multiplier, E4M3))
            tally = Tally.of(y, multiplier, E4M3).reduce(axis=1).merge(tally)
    assert tally
    return [*tally.reduce(), sum(totals)]


def block_kernel(
    name: str, plain: Callable[..., jax.Array], source: Callable[..., tiles.TileSource]
) -> Kernel:
    """A kernel that casts the matrix which `plain` makes, and `source` describes, in its `ways`."""

    def fast(*arrays: Any, ways: tuple[Way, ...], interpret: Any, **options: Any) -> BlockCast:
        return cast_blocks(source(*arrays, **options), ways, interpret)

    def slow(*arrays: Any, ways: tuple[Way, ...], **options: Any) -> BlockCast:
        return reference(plain(*arrays, **options), ways)

    return Kernel(f"{name} in blocks", fast, slow)


def _restored(values: jax.Array, scale_inv: jax.Array) -> jax.Array:
    return values.astype(jnp.float32) * jnp.repeat(scale_inv, BLOCK, axis=1)


RECAST = block_kernel(
    "recast",
    _restored,
    lambda values, scale_inv: tiles.Elementwise(
        lambda x, inverse: [x * inverse], values, by_row=[scale_inv.T]
    ),
)
"""Casts a matrix that is in E4M3 already, given a column of scales for each 128 of its columns."""
