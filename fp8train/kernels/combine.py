"""Sums each token's rows of the experts' results. It reads only the rows that are there."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from fp8train.kernels.kernel import Kernel, Sample
from fp8train.kernels.rows import RowGrid

_BLOCK_ROWS = 2


def reference(
    y: Float[Array, "rows width"], index: Int[Array, "tokens chosen"]
) -> Float[Array, "tokens width"]:
    """For each token, the sum of the rows at its `index`. One past the last row stands for none."""
    return y.at[index].get(mode="fill", fill_value=0).astype(jnp.float32).sum(1).astype(y.dtype)


def combine(y: jax.Array, index: jax.Array, interpret: Any) -> jax.Array:
    """`reference`, where a token costs its own rows and not one for each of its choices."""
    rows = RowGrid(len(index), y.shape[1], _BLOCK_ROWS, interpret)

    def sum_of_rows(y_ref: Any, places: Any, counts: Any, out: Any) -> None:
        def visit(token: jax.Array, _: None) -> None:
            def add(slot: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
                found = (rows.load(y_ref, places[token, slot], tile) for tile in rows.tiles)
                return [total + x.astype(jnp.float32) for total, x in zip(sums, found, strict=True)]

            sums = lax.fori_loop(0, counts[token], add, [rows.zeros(x.size) for x in rows.tiles])
            for tile, total in zip(rows.tiles, sums, strict=True):
                out[token, tile] = total.astype(out.dtype)

        rows.each(visit, None)

    moved = (len(y) + len(index)) * rows.padded * y.dtype.itemsize + index.size * 4
    cost = pl.CostEstimate(flops=y.size, transcendentals=0, bytes_accessed=moved)
    arrays = (rows.pad(y), jnp.sort(index, axis=1), (index < len(y)).sum(1))
    how: Any = {"name": "sum_over_experts", "inner": (len(y) / len(index),), "cost": cost}
    (found,) = rows.launch(sum_of_rows, [((rows.count, rows.padded), y.dtype)], *arrays, **how)
    return found[:, : rows.width]


def _sample(most: int, y: Any, index: Any) -> Sample:
    """Each row is chosen about once, and the other choices have none."""
    rows, shape = min(len(y), most), (min(len(index), most), index.shape[1])
    places = np.random.default_rng(0).integers(max(math.prod(shape), rows + 1), size=shape)
    return (y.update(shape=(rows, y.shape[1])), np.int32(places.clip(max=rows))), {}


COMBINE = Kernel("sum over experts", combine, reference, _sample)
