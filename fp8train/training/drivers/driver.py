"""`Driver`: feeds a program's steps from its data, and scores its state on the held-out data."""

import collections
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.data.dataset import Position
from fp8train.data.prefetch import prefetch
from fp8train.data.rows import count_targets
from fp8train.parallel.placement import own_rows, put
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.runs.state import TrainState
from fp8train.training.step import Batch, Program


class Driver:
    """Serves an objective whose batches do not depend on the model. All processes call it alike."""

    def __init__(self, program: Program, data: Any, run: Path) -> None:
        self.program, self.data, self.run = program, data, run
        self.figures: dict[str, float] = {}  # of the latest batch, to be logged beside its metrics
        self.answers: list[dict[str, Any]] = []  # a few that were sampled for it
        self._own = own_rows(program.rows_shape)

    def begin(self, state: TrainState, progress: Progress, *, seeded: bool) -> None:
        """See the state with which a new run starts. If `seeded`, what trains is from the seed."""

    def fetched(self, start: Progress) -> Generator[tuple[Any, Position], None, None]:
        """Yield each step's data, and the position after it. A thread reads ahead."""

        def fetch(position: Position) -> tuple[Any, Position]:
            rows, after = self.data.batch(
                position, self.program.config.batch_size, self._own, start.fork
            )
            return self.place(rows), after

        return prefetch(fetch, start.rows)

    def place(self, rows: np.ndarray) -> Any:
        """Do what needs no model with this process's part of the data's batch."""
        return self.program.place(rows)

    def batch(self, step: int, state: TrainState, fetched: Any) -> Batch:
        """Return the batch that this step trains on."""
        return self.program.objective.before_step(step, state.weights, fetched)

    def calibrated(
        self, step: int, state: TrainState, fetched: Any, batch: Batch
    ) -> tuple[TrainState, Batch]:
        """Set the scales that are not yet set. Also returns the batch that goes with them."""
        return state._replace(scales=self.program.calibrate(state, batch)), batch

    def evaluate(self, state: TrainState) -> dict[str, float]:
        """Return the objective's scores. With nothing held out, there are none."""
        program = self.program

        def means(held_out: Iterator[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
            sums: dict[str, float] = collections.defaultdict(float)
            targets = 0
            for rows, lengths in held_out:
                placed = put((rows, lengths), program.layout.sharding(("batch",), lengths.shape))
                totals = program.evaluate(state.model_arrays, state.scales, *placed)
                for name, total in totals.items():
                    sums[name] += float(total)
                targets += count_targets(rows, lengths)
            return {name: total / targets for name, total in sums.items()}

        return program.objective.evaluate(self.data, program.rows_shape.shape[1], means)
