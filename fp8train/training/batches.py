"""The stream of batches, fetched ahead and placed on their devices."""

from collections.abc import Generator

from fp8train.data.dataset import Dataset, Position
from fp8train.data.prefetch import prefetch
from fp8train.parallel.placement import own_rows
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.training.gradients import Batch
from fp8train.training.step import Program


def batches(
    program: Program, data: Dataset, start: Progress
) -> Generator[tuple[Batch, Position], None, None]:
    """Yield each batch, with the position after it. A process reads only its devices' rows."""
    own = own_rows(program.rows_shape)

    def fetch(position: Position) -> tuple[Batch, Position]:
        rows, after = data.batch(position, program.config.batch_size, own, start.fork)
        return program.place(rows), after

    return prefetch(fetch, start.rows)
