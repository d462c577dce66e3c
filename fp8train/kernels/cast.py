"""Casts each row to FP8 and measures it, while it is in registers."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.kernels.rounding import Cast, Tally, saturate
from fp8train.kernels.rows import Rows
from fp8train.kernels.tiles import Inputs, cast_tiles
from fp8train.numerics.formats import Format

_BLOCK_ROWS = 16


def cast_rows(
    rows: Rows,
    produce: Callable[..., Iterable[jax.Array]],
    arrays: Iterable[jax.Array],
    scale: jax.Array,
    fmt: Format,
) -> Cast:
    """Quantize the float32 tiles that `produce(row, *references to arrays)` gives for each row."""
    sizes = sorted({tile.size for tile in rows.tiles})

    def fused_cast(*refs: Any) -> None:
        *inputs, scale_ref, out, statistics = refs
        multiplier = scale_ref[0]

        def visit(row: jax.Array, totals: dict[int, Any]) -> dict[int, Any]:
            totals = dict(totals)
            for tile, y in zip(rows.tiles, produce(row, *inputs), strict=True):
                out[row, tile] = saturate(y, multiplier, fmt).astype(fmt.dtype)
                totals[tile.size] = Tally.of(y, multiplier, fmt).merge(totals[tile.size])
            return totals

        totals = rows.each(visit, {size: Tally(*[rows.zeros(size)] * 3) for size in sizes})
        for slot, size in enumerate(sizes):
            for place, total in enumerate(totals[size].reduce()):
                statistics[rows.block, slot, place] = total

    results = [((rows.count, rows.padded), fmt.dtype), ((rows.blocks, len(sizes), 3), "float32")]
    values, statistics = rows.launch(fused_cast, results, *arrays, scale.reshape(1))
    return Cast(values[:, : rows.width], statistics[..., 0].max(), statistics[..., 1:].sum((0, 1)))


def cast(x: jax.Array, scale: jax.Array, fmt: Format, interpret: Any) -> Cast:
    """Cast and measure in one pass, with no prologue. Any cut into rows will do."""
    width = next((n for n in (4096, 2048, 1024, 512, 256, 128) if x.size % n == 0), x.shape[-1])
    rows = Rows(x.size // width, width, _BLOCK_ROWS, interpret)

    def produce(row: jax.Array, ref: Any) -> Iterable[jax.Array]:
        return (rows.load(ref, row, tile).astype(jnp.float32) for tile in rows.tiles)

    return cast_rows(rows, produce, [rows.pad(x.reshape(-1, width))], scale, fmt).like(x.shape)


def cast_both_ways(x: jax.Array, scale: jax.Array, fmt: Format, interpret: Any) -> Cast:
    return cast_tiles(lambda x: x, Inputs(x), scale, fmt, interpret)
