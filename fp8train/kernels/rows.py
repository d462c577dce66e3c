"""Launches kernels that work row by row, straight from global memory to registers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fp8train import compat
from fp8train.kernels.frames import THREADS, Launch, ShapeDtype, frame_for, strided_layout
from fp8train.kernels.kernel import Pace

_TILE = 8 * THREADS  # 16 bytes of bfloat16 a thread: the widest load


class RowGrid:
    """Shares `count` rows out to thread blocks of one warpgroup, which take `block_rows` each.

    A row is padded so that all threads hold equally many values, and is loaded in `tiles`.
    """

    def __init__(self, count: int, width: int, block_rows: int, interpret: Any) -> None:
        self.count, self.width, self.block_rows = count, width, block_rows
        self.frame = frame_for(interpret)
        self.blocks = pl.cdiv(count, block_rows)
        self.padded = end = pl.cdiv(width, THREADS) * THREADS
        self.tiles: list[Any] = [pl.ds(at, min(_TILE, end - at)) for at in range(0, end, _TILE)]

    def pad(self, x: Array) -> Array:
        """Add zeros after each row. Only a width that is no multiple of 128 pays for the copy."""
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, self.padded - self.width)])

    def matrix(self, x: Array) -> Array:
        return self.pad(x.reshape(self.count, self.width))

    def load(self, ref: Any, *index: Any) -> Array:
        """Load a tile. By default each dtype would get its own layout, and they could not mix."""
        if self.frame.interpret:
            return ref[index]
        return compat.load_tile(ref.at[index], strided_layout(index[-1].size))

    def zeros(self, size: int) -> Array:
        zeros = jnp.zeros(size, jnp.float32)
        if self.frame.interpret:
            return zeros
        return compat.mosaic_gpu().layout_cast(zeros, strided_layout(size))

    def fold(self, visit: Callable[[Array, Any], Any], totals: Any = None) -> Any:
        """Fold `visit(row, totals)` over this thread block's rows."""
        first = self.frame.block_index(0) * self.block_rows
        return lax.fori_loop(first, jnp.minimum(first + self.block_rows, self.count), visit, totals)

    def launch(
        self,
        name: str,
        body: Callable[..., None],
        arrays: Sequence[Array],
        results: Sequence[ShapeDtype],
        inner: tuple[float, ...] = (),
        cost: pl.CostEstimate | None = None,
    ) -> Any:
        """Run `body` as `Frame.launch` does. `inner` has the mean trips of its loops in a row."""
        trips = (self.count / self.blocks, *inner)
        pace = Pace(THREADS * self.blocks, self.count * self.padded, trips=trips)
        return self.frame.launch(Launch(name, (self.blocks,), pace, cost), body, arrays, results)
