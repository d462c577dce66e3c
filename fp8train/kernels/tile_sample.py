"""Collects the statistics of a cast that works in tiles.

Counting costs nearly as many instructions as casting. So a tile's underflows are counted only if
it is in a sample, and its overflows only if its amax shows that it has some. The amax and the count
of overflows are exact.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fp8train.kernels.frames import Frame, ShapeDtype
from fp8train.kernels.rounding import magnitude, out_of_range
from fp8train.numerics.formats import Format

_LONGEST_STRIDE, _FEWEST_TILES = 16, 64  # A tensor with no more tiles is counted whole.


@dataclass(frozen=True)
class TileSample:
    """The tiles on every few diagonals of a grid, so that no row or column of tiles is favoured."""

    grid: tuple[int, int]

    @property
    def stride(self) -> int:
        rows, columns = self.grid
        return max(min(rows * columns // _FEWEST_TILES, rows, columns, _LONGEST_STRIDE), 1)

    @property
    def share(self) -> float:
        return float(self._chosen().mean())

    def result(self, more: int = 0) -> ShapeDtype:
        """Describe the array of each tile's amax, overflows, underflows, and `more` sums."""
        return (3 + more, *self.grid), "float32"

    def record(
        self,
        frame: Frame,
        statistics: Any,
        amax: Array,
        overflows: Array,
        pairs: Iterator[tuple[Array, Array]],
        fmt: Format,
    ) -> None:
        """Write this tile's entries, in the kernel. `overflows` says whether it has any.

        `pairs` yields each fragment with its multiplier. Only a tile that counts loads them.
        """
        at = (frame.block_index(0), frame.block_index(1))
        sampled = lax.rem(at[0] + at[1], self.stride) == 0
        for place, value in enumerate((amax, 0.0, 0.0)):
            statistics[place, *at] = value

        @pl.when(sampled | overflows)
        def _() -> None:
            found = (out_of_range(x, multiplier, fmt) for x, multiplier in pairs)
            # Each fragment is summed whole, or the compiler would hold all in registers at once.
            sums = [[count.sum(axis=1).sum() for count in pair] for pair in found]
            over, under = (sum(counts[1:], counts[0]) for counts in zip(*sums, strict=True))
            statistics[1, *at] = over
            statistics[2, *at] = jnp.where(sampled, under, 0.0)

    def by_row(self, statistics: Array) -> Array:
        """Reduce the statistics over each row of tiles, and scale its sampled underflows up."""
        sums = statistics[1:].sum(2).at[1].divide(np.float32(self._chosen().mean(1)))
        return jnp.vstack([magnitude(statistics[0]).max(1), sums])

    def _chosen(self) -> np.ndarray:
        return np.indices(self.grid).sum(0) % self.stride == 0
