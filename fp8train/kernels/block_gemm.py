"""GEMMs with a scale for each 128 contracted values, whose rows may be grouped by expert.

Both operands have the contracted axis last. The tensor cores sum one block of it at a time, and
that sum is scaled and added in float32, so their own lossy accumulation never runs further. A team
makes 128 x 256 results, and so reads a quarter less than two blocks of 128 x 128 would.

Rows come in tiles of 128, and `ends` counts the tiles up to each group's last. A dense GEMM is one
group. Tiles past the last group cost no FLOPs, and are never read. Operands in 16 bits have None
for their scales.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from fp8train.kernels import tiles
from fp8train.kernels.frames import Stream, frame_for
from fp8train.kernels.kernel import Kernel, Sample, normal
from fp8train.numerics.blocks import BLOCK

_STEP_BYTES = 128  # of each row of a tile, in one step: the span of a swizzle
_BAND = (64, BLOCK)
_NEIGHBOURS = 16  # tiles of rows that run side by side, so that both operands stay in the L2 cache

Scales = jax.Array | None


class _Job(NamedTuple):
    """Inside a kernel: what one team multiplies, beside its tile of `a` and its tiles of `b`."""

    first: Any  # block along the contracted axis
    blocks: jax.Array  # how many
    of_b: tuple[jax.Array, ...]  # the leading index in `b`
    of_result: tuple[jax.Array, ...]


def project(
    a: jax.Array, a_scales: Scales, b: jax.Array, b_scales: Scales, ends: jax.Array, **how: Any
) -> jax.Array:
    """Each tile of `a`, M x K, times its group's weight in `b`, G x N x K.

    The scales are K/128 x M, and G x N/128 x K/128.
    """
    group = group_of(ends, len(a) // BLOCK)

    def job(tile: jax.Array, _: jax.Array, groups: Any) -> _Job:
        blocks = jnp.where(groups[tile] < len(b), a.shape[1] // BLOCK, 0)
        return _Job(0, blocks, (jnp.minimum(groups[tile], len(b) - 1),), ())

    return _gemm("block_gemm", job, (a, b, group), (a_scales, b_scales), (), **how)


def weight_gradient(
    a: jax.Array, a_scales: Scales, b: jax.Array, b_scales: Scales, ends: jax.Array, **how: Any
) -> jax.Array:
    """For each group, `a`, K x M, times `b`, N x M, over that group's part of M. Gives G x K x N.

    The scales are M/128 x K, and M/128 x N.
    """

    def job(_: jax.Array, group: jax.Array, edges: Any) -> _Job:
        return _Job(edges[group], edges[group + 1] - edges[group], (), (group,))

    arrays = (a, b, jnp.pad(ends, (1, 0)))
    return _gemm("block_gemm_by_group", job, arrays, (a_scales, b_scales), ends.shape, **how)


def _gemm(
    name: str,
    job: Callable[..., _Job],
    arrays: tuple[jax.Array, jax.Array, jax.Array],
    scales: tuple[Scales, Scales],
    groups: tuple[int, ...],
    *,
    dtype: Any,
    interpret: Any,
) -> jax.Array:
    (a, b, _), frame = arrays, frame_for(interpret)
    shape, depth = (*groups, len(a), b.shape[-2]), _STEP_BYTES // a.dtype.itemsize
    members = 2 - shape[-1] // BLOCK % 2
    width = members * BLOCK
    teams = (math.prod(groups), len(a) // BLOCK, shape[-1] // width)
    given = [x for x in scales if x is not None]

    def body(a_ref: Any, b_ref: Any, table: Any, *refs: Any, staged: Any = None) -> None:
        *scale_refs, out = refs
        (group, row, column), member = _place(frame.place(0), *teams[1:]), frame.place(1)
        own, mine = job(row, group, table), pl.ds(member * BLOCK, BLOCK)

        def at(step: jax.Array) -> jax.Array:
            return own.first * (BLOCK // depth) + step

        lead = (None,) * len(own.of_b)
        streams: list[Stream] = [
            (a_ref, lambda step: (row, at(step)), (BLOCK, depth)),
            (b_ref, lambda step: (*own.of_b, column, at(step)), (*lead, width, depth)),
        ]
        if given:
            streams.append((scale_refs[0], lambda step: (at(step), row), (None, BLOCK)))
        if given and groups:
            streams.append((scale_refs[1], lambda step: (at(step), column), (None, width)))

        def visit(step: jax.Array, left: Any, right: Any, *rest: Any) -> list[jax.Array]:
            *vectors, totals = rest
            whole = (
                scale_refs[1][*own.of_b, column * members + member, step]
                if len(vectors) == 1
                else 1.0
            )
            found = []
            for band, total in zip(tiles.bands(), totals, strict=True):
                product = frame.dot_transposed(left.at[band], right.at[mine])
                for axis, (ref, span) in enumerate(zip(vectors, (band, mine), strict=False)):
                    product *= frame.spread(
                        frame.load_vector(ref.at[span], axis) * whole, axis, _BAND
                    )
                found.append(total + product)
            return found

        def around(fold: Callable[[Any], Any]) -> None:
            totals = fold([frame.full(_BAND, 0) for _ in tiles.bands()])
            for band, total in zip(tiles.bands(), totals, strict=True):
                rows = pl.ds(row * BLOCK + band.start, band.size)
                result = out.at[*own.of_result, rows, pl.ds(column * width + mine.start, BLOCK)]
                frame.send([total], [result], None if staged is None else [[staged.at[member]]])

        frame.fold_in_team(visit, own.blocks * (BLOCK // depth), streams, around, members)

    body.__name__ = body.__qualname__ = name  # by which `verify` and a profile know it
    moved = sum(x.size * x.dtype.itemsize for x in (a, b, *given))
    moved += math.prod(shape) * jnp.dtype(dtype).itemsize
    cost = pl.CostEstimate(flops=2 * a.size * shape[-1], transcendentals=0, bytes_accessed=moved)
    grid, staged = (math.prod(teams), members), frame.shared((members, *_BAND), dtype, BLOCK)
    return frame.launch_teams(body, (*arrays, *given), (shape, dtype), grid, cost, staged=staged)


def _place(number: jax.Array, rows: int, columns: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A team's group, row and column. A strip of `_NEIGHBOURS` rows is finished before the next."""
    group, number = lax.div(number, rows * columns), lax.rem(number, rows * columns)
    top = lax.div(number, _NEIGHBOURS * columns) * _NEIGHBOURS
    number, height = number - top * columns, jnp.minimum(rows - top, _NEIGHBOURS)
    return group, top + lax.rem(number, height), lax.div(number, height)


def group_of(ends: jax.Array, count: int) -> jax.Array:
    """Each tile's group, or the number past the last."""
    return (jnp.arange(count)[:, None] >= ends[None]).sum(1)


def _restored(values: jax.Array, scales: Scales) -> jax.Array:
    """A matrix in float32, given a scale for each block of each row, or of each 128 rows."""
    if scales is None:
        return values
    runs = values.astype(jnp.float32).reshape(len(scales), -1, scales.shape[1], BLOCK)
    return (runs * scales[:, None, :, None]).reshape(values.shape)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum("mk,nk->mn", a, b, preferred_element_type=jnp.float32)


def _project_widened(
    a: jax.Array, a_scales: Scales, b: jax.Array, b_scales: Scales, ends: jax.Array, *, dtype: Any
) -> jax.Array:
    group, a = group_of(ends, len(a) // BLOCK), _restored(a, jax.tree.map(jnp.transpose, a_scales))

    def times(rows: jax.Array, index: Any) -> jax.Array:
        weight = _restored(*jax.tree.map(lambda x: x[index], (b, b_scales)))
        return _product(rows, weight).astype(dtype)

    tiled = a.reshape(len(group), BLOCK, -1)
    y = times(a, 0) if len(b) == 1 else lax.map(lambda own: times(*own), (tiled, group))
    return jnp.where(jnp.repeat(group < len(b), BLOCK)[:, None], y.reshape(len(a), -1), 0)


def _weight_gradient_widened(
    a: jax.Array, a_scales: Scales, b: jax.Array, b_scales: Scales, ends: jax.Array, *, dtype: Any
) -> jax.Array:
    group = group_of(ends, a.shape[1] // BLOCK)
    used = jnp.repeat(group < len(ends), BLOCK)[None]
    sides = [
        jnp.where(used, _restored(values, jax.tree.map(jnp.transpose, scales)), 0)
        for values, scales in ((a, a_scales), (b, b_scales))
    ]
    if len(ends) == 1:
        return _product(*sides)[None].astype(dtype)

    def add(tile: jax.Array, totals: jax.Array) -> jax.Array:
        own = (lax.dynamic_slice_in_dim(x, tile * BLOCK, BLOCK, axis=1) for x in sides)
        return totals.at[group[tile]].add(_product(*own), mode="drop")

    zeros = jnp.zeros((len(ends), len(a), len(b)), jnp.float32)
    return lax.fori_loop(0, len(group), add, zeros).astype(dtype)


def _sample(a: Any, a_scales: Any, b: Any, _: Any, ends: Any, **options: Any) -> Sample:
    """Uneven groups, an empty one, a spare tile, and more steps than the pipeline has stages."""
    edges = np.array([5, 5, 6] if len(ends) > 1 else [7], np.int32)
    rows, depth, width = 7 * BLOCK, 5 * BLOCK, (2 + b.shape[-2] // BLOCK % 2) * BLOCK
    shapes: list[Any] = [(depth, rows), (7, depth), (width, rows), (7, width)]
    if b.ndim == 3:
        shapes = [
            (rows, depth),
            (5, rows),
            (len(edges), width, depth),
            (len(edges), width // BLOCK, 5),
        ]
    powers = functools.partial(np.random.default_rng(0).choice, np.array([0.25, 1, 2], "f4"))
    scales = [None if a_scales is None else powers(shape) for shape in shapes[1::2]]
    left, right = normal(shapes[0], a.dtype, 1), normal(shapes[2], b.dtype, 2)
    return (left, scales[0], right, scales[1], edges), options


PROJECT = Kernel("block-scaled GEMM", project, _project_widened, _sample)
WEIGHT_GRADIENT = Kernel(
    "block-scaled GEMM for weights", weight_gradient, _weight_gradient_widened, _sample
)
KERNELS = (PROJECT, WEIGHT_GRADIENT)
NAMES = ("block_gemm", "block_gemm_by_group")
"""What a compiled program calls the two kernels."""
