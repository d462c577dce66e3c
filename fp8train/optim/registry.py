"""The optimizers that `optimizer.name` can select. Needs no JAX."""

from collections.abc import Callable
from typing import Any

from fp8train.config.registry import Registry
from fp8train.optim import optimizers

Build = Callable[[Any, Any], Any]
"""Given the config's `optimizer` section and an Optax schedule, an Optax transformation."""

OPTIMIZERS = Registry[Build]("optimizer", optimizers)


def register_optimizer(name: str, build: Build) -> None:
    """Let `optimizer.name=NAME` select `build(config, schedule)`."""
    OPTIMIZERS.add(name, build)
