"""The stream of batches, fetched ahead and placed on their devices."""

from collections.abc import Generator

import jax

from fp8train.data.corpus import Corpus, Position
from fp8train.data.images import Images
from fp8train.data.prefetch import prefetch
from fp8train.parallel.placement import own_rows, put_own_rows
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.training.step import Program


def batches(
    program: Program, data: Corpus | Images, start: Progress
) -> Generator[tuple[jax.Array, Position], None, None]:
    """Each batch, with the position after it. A process reads only the rows of its devices."""
    own = own_rows(program.batch_shape)

    def fetch(position: Position) -> tuple[jax.Array, Position]:
        rows, after = data.batch(position, program.config.batch_size, own, start.fork)
        return put_own_rows(rows, program.batch_shape), after

    return prefetch(fetch, start.rows)
