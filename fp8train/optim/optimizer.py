"""AdamW or SGD, and the schedules of the learning rate."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from fp8train.config.schema import OptimizerConfig
from fp8train.scaled.ops import cast_tree

_UNDECAYED = ("norm.weight", ".bias")


def learning_rate(config: OptimizerConfig, steps: int, step: jax.Array) -> jax.Array:
    """The rate of update number `step`, counted from 1. No update has a rate of 0."""
    assert config.warmup_steps is not None
    warmup = config.warmup_steps
    count = step.astype(jnp.float32)
    rate = jnp.float32(config.lr)
    if config.schedule != "constant":
        assert config.decay_steps and config.min_lr is not None
        start = warmup if config.schedule == "cosine" else max(steps - config.decay_steps, warmup)
        done = jnp.clip((count - 1 - start) / config.decay_steps, 0, 1)
        left = (1 + jnp.cos(jnp.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
        rate = config.min_lr + (config.lr - config.min_lr) * left
    return jnp.where(count <= warmup, config.lr * count / max(warmup, 1), rate)


def direction(config: OptimizerConfig) -> optax.GradientTransformation:
    """From the gradient to the direction of the update."""
    if config.name == "sgd":
        return optax.identity()
    return optax.scale_by_adam(config.b1, config.b2, config.eps)


@jax.named_scope("optimizer")
def apply_gradients(
    config: OptimizerConfig,
    weights: dict[str, jax.Array],
    moments: Any,
    grads: dict[str, jax.Array],
    *,
    grad_norm: jax.Array,
    rate: jax.Array,
) -> tuple[dict[str, jax.Array], Any]:
    """Clip, then one update, in float32. Biases and the norms' gains do not decay.

    The rate comes from outside, so that it follows the run's step even past a skipped update.
    """
    weights, moments, grads = cast_tree((weights, moments, grads), jnp.float32)
    if config.clip_norm is not None:
        grads = optax.tree.scale(config.clip_norm / jnp.maximum(grad_norm, config.clip_norm), grads)
    directions, moments = direction(config).update(grads, moments)
    decay = {name: 0.0 if name.endswith(_UNDECAYED) else config.weight_decay for name in weights}
    updated = jax.tree.map(lambda w, d, wd: w - rate * (d + wd * w), weights, directions, decay)
    return updated, moments
