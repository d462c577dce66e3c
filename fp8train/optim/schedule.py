"""Schedules."""

from typing import Any

import jax
import jax.numpy as jnp

from fp8train.config.schema import OptimizerConfig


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


def schedule_for(config: OptimizerConfig, steps: int) -> Any:
    return lambda count: learning_rate(config, steps, count + 1)
