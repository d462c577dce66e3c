"""Casts a matrix to FP8 under one scale, and measures it in the same pass.

Given no scale, a casting kernel only measures the amax, from which current scaling takes one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fp8train.kernels.block_cast import block_kernel
from fp8train.kernels.kernel import Kernel, TrialInputs, fewer_rows
from fp8train.kernels.micro_cast import micro_kernel
from fp8train.kernels.rounding import Cast, magnitude, out_of_range, scaled
from fp8train.kernels.rows import RowGrid
from fp8train.kernels.survey import survey_kernel
from fp8train.kernels.tiles import TileSource, cast_tiles, elementwise
from fp8train.numerics.formats import Format
from fp8train.numerics.observation import amax_of, measure
from fp8train.numerics.quantize import quantize

_BLOCK_ROWS = 16


@dataclass(frozen=True)
class CastingKernel(Kernel):
    """A kernel that casts under one scale, with its counterparts for the other recipes."""

    in_blocks: Kernel = field(kw_only=True)  # of 128
    in_microblocks: Kernel = field(kw_only=True)  # MXFP8
    survey: Kernel = field(kw_only=True)  # the pass before a cast to NVFP4


def casting_kernel(
    name: str, plain: Callable[..., Array], tiled: Callable[..., TileSource], by_rows: Any = None
) -> CastingKernel:
    """Build the kernels that cast the matrix which `plain` computes, and `tiled` describes.

    The kernel takes their arrays and then the scale. With the option `both_ways` it works in
    tiles, and writes the transpose too. Without it, the function `by_rows` does the cast.
    """

    def fast(*arrays: Any, fmt: Format, both_ways: bool, interpret: Any, **options: Any) -> Any:
        if both_ways:
            return cast_tiles(tiled(*arrays[:-1], **options), arrays[-1], fmt, interpret)
        return by_rows(*arrays, fmt=fmt, interpret=interpret, **options)

    def reference(*arrays: Any, fmt: Format, both_ways: bool, **options: Any) -> Any:
        # With no barrier, XLA would skip the rounding to the matrix's own type.
        x, scale = lax.optimization_barrier(plain(*arrays[:-1], **options)), arrays[-1]
        if scale is None:
            return amax_of(x)
        values, seen = quantize(x, scale, fmt), measure(x, scale, fmt)
        counts = jnp.stack([seen.overflows + jnp.isnan(x).sum(dtype=jnp.float32), seen.underflows])
        return Cast(values, seen.amax, counts, values.T if both_ways else None)

    return CastingKernel(
        name,
        fast,
        reference,
        compared=_without_underflows,
        in_blocks=block_kernel(name, plain, tiled),
        in_microblocks=micro_kernel(name, plain, tiled),
        survey=survey_kernel(name, plain, tiled, stores=plain is not _itself),
    )


def _itself(x: Array) -> Array:
    return x


def _without_underflows(found: Any) -> Any:
    """Drop the count of underflows from a `Cast`, since it may be an estimate."""
    return found._replace(counts=found.counts[0]) if isinstance(found, Cast) else found


def cast_rows(
    name: str, rows: RowGrid, produce: Any, arrays: list[Array], scale: Array | None, fmt: Format
) -> Any:
    """Return a `Cast` of a matrix that is computed row by row; or with no scale, its amax.

    `produce` takes a row's index and references to the arrays, and yields its tiles in float32.
    """
    sizes, frame = sorted({tile.size for tile in rows.tiles}), rows.frame
    folds: list[Any] = [(jnp.maximum, jnp.max), *[(jnp.add, jnp.sum)] * 2 * (scale is not None)]

    def body(*refs: Any) -> None:
        *inputs, statistics = refs
        if scale is not None:
            *inputs, scale_ref, out = inputs
            multiplier = scale_ref[0]

        # Each thread keeps totals of its own, so that none waits for a reduction.
        def visit(row: Array, totals: dict[int, Any]) -> dict[int, Any]:
            totals = dict(totals)
            for tile, y in zip(rows.tiles, produce(row, *inputs), strict=True):
                seen = [frame.abs(y)]
                if scale is not None:
                    out[row, tile] = frame.to_fp8(scaled(y, multiplier), fmt.dtype)
                    seen += out_of_range(y, multiplier, fmt)
                pairs = zip(folds, totals[tile.size], seen, strict=True)
                totals[tile.size] = [merge(total, new) for (merge, _), total, new in pairs]
            return totals

        totals = rows.fold(visit, {size: [rows.zeros(size)] * len(folds) for size in sizes})
        for slot, size in enumerate(sizes):
            for place, ((_, reduce), total) in enumerate(zip(folds, totals[size], strict=True)):
                statistics[frame.block_index(0), slot, place] = reduce(total)

    statistics = ((rows.blocks, len(sizes), len(folds)), "float32")
    if scale is None:
        return magnitude(rows.launch(f"{name}_amax", body, arrays, [statistics])[0]).max()
    results = [((rows.count, rows.padded), fmt.dtype), statistics]
    values, seen = rows.launch(name, body, [*arrays, scale.reshape(1)], results)
    return Cast(values[:, : rows.width], magnitude(seen[..., 0]).max(), seen[..., 1:].sum((0, 1)))


def _by_rows(x: Array, scale: Array | None, fmt: Format, interpret: Any) -> Any:
    """Cast a tensor that is in memory, reshaped to the rows that suit the kernel."""
    width = _row_width(x)
    rows = RowGrid(x.size // width, width, _BLOCK_ROWS, interpret)

    def produce(row: Array, ref: Any) -> Iterable[Array]:
        return (rows.load(ref, row, tile).astype(jnp.float32) for tile in rows.tiles)

    found = cast_rows("cast", rows, produce, [rows.matrix(x)], scale, fmt)
    return found if scale is None else found._replace(values=found.values.reshape(x.shape))


def _row_width(x: Any) -> int:
    return next((n for n in (4096, 2048, 1024, 512, 256, 128) if x.size % n == 0), x.shape[-1])


def tiled(x: Array) -> TileSource:
    """Describe a matrix that is in memory to a cast."""
    return elementwise("cast", lambda _, x: [x], x, cheap=True)


def _trial_inputs(most: int, x: Any, scale: Any, **options: Any) -> TrialInputs:
    """Reshape as the kernel does, so that tensors with the same rows share one trial."""
    width = x.shape[1] if options["both_ways"] else _row_width(x)
    return fewer_rows(most, x.update(shape=(x.size // width, width)), scale, **options)


CAST = replace(casting_kernel("cast", _itself, tiled, _by_rows), trial_inputs=_trial_inputs)
