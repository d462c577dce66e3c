"""The state of a run as plain arrays under dotted names."""

from typing import Any, NamedTuple

import jax

from fp8train.models.skeleton import Arrays


class Counters(NamedTuple):
    step: jax.Array  # batches consumed
    skipped: jax.Array  # steps that were not finite, and so changed nothing
    skipped_in_a_row: jax.Array


class TrainState(NamedTuple):
    weights: dict[str, Any]  # arrays, or `ScaledArray`s: whatever the recipe holds
    optimizer: Any
    scales: Arrays
    counters: Counters


def is_calibrated(state: TrainState) -> bool:
    """Whether every scale is set. Waits for the devices."""
    scales = [x for name, x in state.scales.items() if name.endswith(".scale")]
    return all(x.all() for x in jax.device_get(scales))
