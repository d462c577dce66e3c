"""An objective: the cross-entropy with label smoothing, and the accuracy as a metric.

fp8train train 'plugins=[examples.plugins.label_smoothing]' objective.name=label_smoothing
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fp8train


@dataclass(frozen=True)
class SmoothingConfig(fp8train.ObjectiveConfig):
    smoothing: float = 0.1  # the share of each target that is spread over the whole vocabulary


class LabelSmoothing(fp8train.Objective):
    settings: SmoothingConfig

    def loss(self, model: Any, batch: jax.Array, share: Any) -> Any:
        return model(batch).mean(share, self.token_loss)

    def token_loss(self, logits: jax.Array, log_sums: jax.Array, targets: jax.Array) -> Any:
        # The vocabulary may be split over the mesh. A mask, unlike an index, leaves it so.
        of_target = jnp.sum(
            logits, axis=-1, where=targets[..., None] == jnp.arange(logits.shape[-1])
        )
        smoothing = self.settings.smoothing
        return {
            "loss": log_sums - (1 - smoothing) * of_target - smoothing * logits.mean(axis=-1),
            "accuracy": of_target >= logits.max(axis=-1),
        }


fp8train.register_objective("label_smoothing", LabelSmoothing, SmoothingConfig)
