"""The stream of batches, fetched ahead and placed on their devices."""

import math
from collections.abc import Generator

import jax

from fp8train.data.dataset import Dataset, Position
from fp8train.data.prefetch import prefetch
from fp8train.parallel.placement import own_rows, put_own_rows
from fp8train.runs.checkpoint.manifest import Progress


def batches(
    shape: jax.ShapeDtypeStruct, data: Dataset, start: Progress
) -> Generator[tuple[jax.Array, Position], None, None]:
    """Each batch, with the position after it. A process reads only the rows of its devices."""
    own = own_rows(shape)

    def fetch(position: Position) -> tuple[jax.Array, Position]:
        rows, after = data.batch(position, math.prod(shape.shape[:2]), own, start.fork)
        return put_own_rows(rows, shape), after

    return prefetch(fetch, start.rows)
