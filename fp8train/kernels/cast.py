"""Casts each row to FP8 and measures it, while it is in registers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.kernels import rounding
from fp8train.kernels.block_cast import block_kernel
from fp8train.kernels.kernel import Kernel, Sample, fewer_rows
from fp8train.kernels.rounding import Cast, losses, magnitude, narrowed, scaled, sized
from fp8train.kernels.rows import RowGrid
from fp8train.kernels.tiles import Elementwise, TileSource, cast_tiles
from fp8train.numerics.formats import Format

_BLOCK_ROWS = 16

Produce = Callable[..., Iterable[jax.Array]]
"""Given a row's number and references to the arrays, that row's tiles in float32."""


def cast_rows(
    name: str,
    rows: RowGrid,
    produce: Produce,
    arrays: Iterable[jax.Array],
    scale: jax.Array | None,
    fmt: Format,
) -> Any:
    """A `Cast` of the matrix whose rows `produce` gives; or with no scale, its amax."""
    sizes = sorted({tile.size for tile in rows.tiles})
    folds: list[Any] = [(jnp.maximum, jnp.max), *[(jnp.add, jnp.sum)] * 2 * (scale is not None)]

    def body(*refs: Any) -> None:
        *inputs, statistics = refs
        if scale is not None:
            *inputs, scale_ref, out = inputs
            multiplier = scale_ref[0]

        def visit(row: jax.Array, totals: dict[int, Any]) -> dict[int, Any]:
            """Each thread keeps totals of its own, so that none waits for a reduction."""
            totals = dict(totals)
            for tile, y in zip(rows.tiles, produce(row, *inputs), strict=True):
                seen = [sized(y, rows.interpret)]
                if scale is not None:
                    out[row, tile] = narrowed(scaled(y, multiplier), fmt.dtype, rows.interpret)
                    seen += losses(y, multiplier, fmt)
                pairs = zip(folds, totals[tile.size], seen, strict=True)
                totals[tile.size] = [merge(total, new) for (merge, _), total, new in pairs]
            return totals

        totals = rows.each(visit, {size: [rows.zeros(size)] * len(folds) for size in sizes})
        for slot, size in enumerate(sizes):
            for place, ((_, reduce), total) in enumerate(zip(folds, totals[size], strict=True)):
                statistics[rows.block, slot, place] = reduce(total)

    statistics = ((rows.blocks, len(sizes), len(folds)), "float32")
    if scale is None:
        return magnitude(rows.launch(body, [statistics], *arrays, name=f"{name}_amax")[0]).max()
    results = [((rows.count, rows.padded), fmt.dtype), statistics]
    values, seen = rows.launch(body, results, *arrays, scale.reshape(1), name=name)
    return Cast(values[:, : rows.width], magnitude(seen[..., 0]).max(), seen[..., 1:].sum((0, 1)))


def cast(x: jax.Array, scale: jax.Array | None, fmt: Format, interpret: Any) -> Any:
    """Cast and measure in one pass, with no prologue. Any cut into rows will do."""
    width = _row_width(x)
    rows = RowGrid(x.size // width, width, _BLOCK_ROWS, interpret)

    def produce(row: jax.Array, ref: Any) -> Iterable[jax.Array]:
        return (rows.load(ref, row, tile).astype(jnp.float32) for tile in rows.tiles)

    found = cast_rows("cast", rows, produce, [rows.pad(x.reshape(-1, width))], scale, fmt)
    return found if scale is None else found._replace(values=found.values.reshape(x.shape))


def _row_width(x: Any) -> int:
    return next((n for n in (4096, 2048, 1024, 512, 256, 128) if x.size % n == 0), x.shape[-1])


def cast_both_ways(x: jax.Array, scale: jax.Array | None, fmt: Format, interpret: Any) -> Any:
    return cast_tiles(_as_it_is(x), scale, fmt, interpret)


def _as_it_is(x: jax.Array) -> TileSource:
    return Elementwise("cast", lambda _, x: [x], x, cheap=True)


@dataclass(frozen=True)
class CastingKernel(Kernel):
    """A cast under one scale, with its counterpart that has a scale for each block."""

    in_blocks: Kernel = field(kw_only=True)


def casting_kernel(
    name: str,
    source: Callable[..., jax.Array],
    by_rows: Callable[..., Any] | None,
    by_tiles: Callable[..., Any],
    squares: Callable[..., TileSource],
) -> CastingKernel:
    """A kernel that casts the matrix which `source` makes in plain JAX, of the same arrays.

    Its last array is the scale. It works `by_tiles` if the option `both_ways` is set. `squares`
    describes the matrix to the cast in blocks.
    """

    def fast(*arrays: Any, both_ways: bool, **options: Any) -> Any:
        chosen = by_tiles if both_ways else by_rows
        assert chosen
        return chosen(*arrays, **options)

    def reference(*arrays: Any, fmt: Format, both_ways: bool, **options: Any) -> Any:
        return rounding.reference(source(*arrays[:-1], **options), arrays[-1], fmt, both_ways)

    in_blocks = block_kernel(name, source, squares)
    return CastingKernel(name, fast, reference, meaning=_exact_parts, in_blocks=in_blocks)


def _exact_parts(found: Any) -> Any:
    """Of a `Cast`, all but its underflows, which may be estimated."""
    return found._replace(counts=found.counts[0]) if isinstance(found, Cast) else found


def _sample(most: int, x: Any, scale: Any, **options: Any) -> Sample:
    """Tensors that are cut into the same rows share one check."""
    width = x.shape[1] if options["both_ways"] else _row_width(x)
    return fewer_rows(most, x.update(shape=(x.size // width, width)), scale, **options)


CAST = replace(casting_kernel("cast", lambda x: x, cast, cast_both_ways, _as_it_is), sample=_sample)
