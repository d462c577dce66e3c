"""The stream of batches, fetched ahead and placed on their devices."""

from collections.abc import Generator

import jax

from fp8train.data.corpus import Corpus, Position
from fp8train.data.images import Images
from fp8train.data.prefetch import prefetch
from fp8train.training.step import Program


def batches(
    program: Program, data: Corpus | Images, start: Position
) -> Generator[tuple[jax.Array, Position], None, None]:
    """Each batch, with the position after it."""

    def fetch(position: Position) -> tuple[jax.Array, Position]:
        rows, after = data.batch(position, program.config.batch_size)
        return program.place(rows), after

    return prefetch(fetch, start)
