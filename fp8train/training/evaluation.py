"""Scores on held-out data."""

import collections
from collections.abc import Iterator

import numpy as np

from fp8train.data.corpus import Corpus
from fp8train.data.images import Images
from fp8train.data.rows import count_targets
from fp8train.parallel.placement import put
from fp8train.runs.state import TrainState
from fp8train.training.step import Program


def evaluate(program: Program, state: TrainState, data: Corpus | Images) -> dict[str, float]:
    """`val_loss` in nats, and a classifier's accuracies. With nothing held out, nothing.

    A mixture's `val_loss` weighs the sources as training does, and each one's own is there too.
    """
    rows = program.batch_shape.shape[1]
    if isinstance(data, Images):
        train, test = (_means(program, state, data.whole_split(s, rows)) for s in ("train", "test"))
        return {f"val_{name}": x for name, x in test.items()} | {
            "train_accuracy": train["accuracy"]
        }

    losses = {}
    for name in data.parts:
        batches = data.held_out_batches(name, rows, program.config.eval.max_tokens)
        if means := _means(program, state, batches):
            losses[name] = means["loss"]
    if not losses:
        return {}
    shares = {name: data.parts[name].share for name in losses}
    mean = sum(shares[name] * loss for name, loss in losses.items()) / sum(shares.values())
    each = {f"val_loss/{name}": loss for name, loss in losses.items() if len(losses) > 1}
    return {"val_loss": mean} | each


def _means(
    program: Program, state: TrainState, batches: Iterator[tuple[np.ndarray, np.ndarray]]
) -> dict[str, float]:
    sums: dict[str, float] = collections.defaultdict(float)
    targets = 0
    for rows, lengths in batches:
        placed = put((rows, lengths), program.layout.sharding(("batch",), lengths.shape))
        for name, total in program.evaluate(state.weights, state.scales, *placed).items():
            sums[name] += float(total)
        targets += count_targets(rows, lengths)
    return {name: total / targets for name, total in sums.items()}
