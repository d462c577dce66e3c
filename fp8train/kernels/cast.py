"""Casts each row to FP8 and measures it, while it is in registers.

Its reference is `quantize` and `measure`, from `fp8train.numerics`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.kernels.rows import Rows
from fp8train.numerics.formats import Format
from fp8train.numerics.observation import OVERFLOW_SLACK

_BLOCK_ROWS = 16

Cast = tuple[jax.Array, jax.Array, jax.Array]
"""The float8 array; its source's amax; and the counts of overflows and of underflows."""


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
            # Each thread keeps totals of its own, so no row waits for a reduction.
            totals = dict(totals)
            for tile, y in zip(rows.tiles, produce(row, *inputs), strict=True):
                finite = jnp.abs(y) < jnp.inf
                clipped = jnp.minimum(jnp.maximum(y * multiplier, -fmt.largest), fmt.largest)
                out[row, tile] = jnp.where(finite, clipped, jnp.nan).astype(fmt.dtype)
                size = jnp.where(finite, jnp.abs(y), jnp.inf)
                lost = (size > 0) & (size * multiplier <= fmt.smallest / 2)
                amax, overflows, underflows = totals[tile.size]
                totals[tile.size] = (
                    jnp.maximum(amax, size),
                    overflows
                    + jnp.where(size * multiplier > fmt.largest * OVERFLOW_SLACK, 1.0, 0.0),
                    underflows + jnp.where(lost, 1.0, 0.0),
                )
            return totals

        totals = rows.each(visit, {size: (rows.zeros(size),) * 3 for size in sizes})
        for slot, size in enumerate(sizes):
            amax, overflows, underflows = totals[size]
            for place, total in enumerate((amax.max(), overflows.sum(), underflows.sum())):
                statistics[rows.block, slot, place] = total

    results = [((rows.count, rows.padded), fmt.dtype), ((rows.blocks, len(sizes), 3), "float32")]
    values, statistics = rows.launch(fused_cast, results, *arrays, scale.reshape(1))
    return values[:, : rows.width], statistics[..., 0].max(), statistics[..., 1:].sum((0, 1))


def cast(x: jax.Array, scale: jax.Array, fmt: Format, interpret: Any) -> Cast:
    """Cast and measure in one pass, with no prologue. Any cut into rows will do."""
    width = next((n for n in (4096, 2048, 1024, 512, 256, 128) if x.size % n == 0), x.shape[-1])
    rows = Rows(x.size // width, width, _BLOCK_ROWS, interpret)

    def produce(row: jax.Array, ref: Any) -> Iterable[jax.Array]:
        return (rows.load(ref, row, tile).astype(jnp.float32) for tile in rows.tiles)

    values, amax, counts = cast_rows(rows, produce, [rows.pad(x.reshape(-1, width))], scale, fmt)
    return values.reshape(x.shape), amax, counts
