"""Makes a matrix, and finds the amaxes from which its NVFP4 copies take their outer scales.

One copy may take the Hadamard transform, so its amax is that of the transformed matrix.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fp8train.kernels import tiles
from fp8train.kernels.frames import frame_for
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.lines import STARTS, lines_for
from fp8train.kernels.micro_cast import largest
from fp8train.kernels.rounding import magnitude
from fp8train.numerics import hadamard
from fp8train.numerics.observation import amax_of


class Survey(NamedTuple):
    """A matrix, and its two copies' amaxes."""

    matrix: Array | None  # None if it is the kernel's operand
    amaxes: Array


def _survey(source: tiles.TileSource, stores: bool, rotated: bool, interpret: Any) -> Survey:
    grid, frame = source.grid, frame_for(interpret)
    assert grid.tile_width == tiles.WIDTH and source.held
    lines, count = lines_for(frame), len(source.arrays)

    def body(*refs: Any, fetched: Any = None) -> None:
        fragments, by_row = [], []
        for x in source.fragments(frame, grid, refs[:count], fetched):
            fragments.append(x)
            by_row.append(frame.abs(x.values).max(axis=1))
        homes = fetched[0] if fetched else [None] * grid.parts
        made = [
            lines.tile([x for x in fragments if x.part == part], homes[part], held=True)
            for part in range(grid.parts)
        ]
        places = [(tiles.own_rows(frame), grid.own_columns(frame, n)) for n in range(grid.parts)]
        results = [refs[count].at[place] for place in places if stores]
        with lines.copying_out(made[: len(results)], results):
            at = frame.block_index(0), frame.block_index(1)
            refs[-1][0, *at] = amax = tiles.largest(by_row)
            if rotated:
                spans = (lines.read(x, "columns", n, hadamard.SIZE) for x in made for n in STARTS)
                found = (largest(frame, hadamard.butterflies(values)) for values in spans)
                amax = functools.reduce(jnp.maximum, found).max(axis=1).max() * hadamard.GAIN
            refs[-1][1, *at] = amax

    results = [((grid.height, grid.parts * grid.width), grid.fetched[0])] * stores
    *matrix, by_tile = frame.launch(
        grid.launch(f"{source.name}_survey" + "_rotated" * rotated),
        body,
        source.arrays,
        [*results, ((2, *grid.shape), "float32")],
        fetched=grid.scratch(frame),
    )
    return Survey(matrix[0] if stores else None, magnitude(by_tile).max((1, 2)))


def survey_kernel(
    name: str, plain: Any, tiled: Callable[..., tiles.TileSource], *, stores: bool
) -> Kernel:
    """Build the kernel that surveys the matrix which `plain` computes, and `tiled` describes."""

    def fast(*arrays: Any, rotated: bool, interpret: Any, **options: Any) -> Survey:
        return _survey(tiled(*arrays, **options), stores, rotated, interpret)

    def reference(*arrays: Any, rotated: bool, **options: Any) -> Survey:
        x = lax.optimization_barrier(plain(*arrays, **options))
        amaxes = [amax_of(x), amax_of(hadamard.rotate_rows(x, 1) if rotated else x)]
        return Survey(x if stores else None, jnp.stack(amaxes))

    return Kernel(f"{name}: amax for NVFP4", fast, reference)
