"""Scores on held-out data."""

import collections
import functools
from collections.abc import Iterator

import numpy as np

from fp8train.data.dataset import Dataset
from fp8train.data.rows import count_targets
from fp8train.parallel.placement import put
from fp8train.runs.state import TrainState
from fp8train.training.step import Program


def evaluate(program: Program, state: TrainState, data: Dataset) -> dict[str, float]:
    """Return the objective's scores. With nothing held out, there are none."""
    means = functools.partial(_means, program, state)
    return program.objective.evaluate(data, program.rows_shape.shape[1], means)


def _means(
    program: Program, state: TrainState, batches: Iterator[tuple[np.ndarray, np.ndarray]]
) -> dict[str, float]:
    sums: dict[str, float] = collections.defaultdict(float)
    targets = 0
    for rows, lengths in batches:
        placed = put((rows, lengths), program.layout.sharding(("batch",), lengths.shape))
        for name, total in program.evaluate(state.model_arrays, state.scales, *placed).items():
            sums[name] += float(total)
        targets += count_targets(rows, lengths)
    return {name: total / targets for name, total in sums.items()}
