"""Sums each token's rows of the experts' results. It reads only the rows that are there."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from fp8train.kernels.kernel import Kernel, TrialInputs
from fp8train.kernels.rows import RowGrid

_BLOCK_ROWS = 2


def reference(
    y: Float[Array, "rows width"], index: Int[Array, "tokens chosen"]
) -> Float[Array, "tokens width"]:
    """Sum the rows of `y` that each token's `index` names. The index `len(y)` names no row."""
    return y.at[index].get(mode="fill", fill_value=0).astype(jnp.float32).sum(1).astype(y.dtype)


def _combine(y: Array, index: Array, interpret: Any) -> Array:
    """Compute `reference` without loading anything for the indices that name no row."""
    rows = RowGrid(len(index), y.shape[1], _BLOCK_ROWS, interpret)

    def body(y_ref: Any, places: Any, counts: Any, out: Any) -> None:
        def visit(token: Array, _: None) -> None:
            def add(slot: Array, sums: list[Array]) -> list[Array]:
                found = (rows.load(y_ref, places[token, slot], tile) for tile in rows.tiles)
                return [total + x.astype(jnp.float32) for total, x in zip(sums, found, strict=True)]

            sums = lax.fori_loop(0, counts[token], add, [rows.zeros(x.size) for x in rows.tiles])
            for tile, total in zip(rows.tiles, sums, strict=True):
                out[token, tile] = total.astype(out.dtype)

        rows.fold(visit)

    moved = (len(y) + len(index)) * rows.padded * y.dtype.itemsize + index.size * 4
    cost = pl.CostEstimate(flops=y.size, transcendentals=0, bytes_accessed=moved)
    arrays = (rows.pad(y), jnp.sort(index, axis=1), (index < len(y)).sum(1))
    results, trips = [((rows.count, rows.padded), y.dtype)], (len(y) / len(index),)
    (found,) = rows.launch("sum_over_experts", body, arrays, results, trips, cost)
    return found[:, : rows.width]


def _trial_inputs(most: int, y: Any, index: Any) -> TrialInputs:
    """Draw indices that name each row about once, and otherwise no row."""
    rows, shape = min(len(y), most), (min(len(index), most), index.shape[1])
    places = np.random.default_rng(0).integers(max(math.prod(shape), rows + 1), size=shape)
    return (y.update(shape=(rows, y.shape[1])), np.int32(places.clip(max=rows))), {}


COMBINE = Kernel("sum over experts", _combine, reference, _trial_inputs)
