"""The optimizers that `optimizer.name` can select. Needs no JAX."""

from collections.abc import Callable
from typing import Any

from fp8train.config.registry import Registry
from fp8train.config.schema import OptimizerConfig
from fp8train.errors import UsageError

Build = Callable[[Any, Any], Any]
"""Given the config's `optimizer` section and an Optax schedule, an Optax transformation."""

OPTIMIZERS = Registry[Build]("optimizer", "optim.optimizers", Callable)


def register_optimizer(
    name: str, build: Build, config: type[OptimizerConfig] = OptimizerConfig
) -> None:
    """Let `optimizer.name=NAME` select an optimizer.

    Args:
        name: what the config calls it.
        build: `build(config, schedule)` returns an Optax transformation, whose updates are added to
            the weights. `schedule` gives the rate of the run's current step, whatever its argument.
        config: a frozen dataclass that extends `OptimizerConfig` with the optimizer's own keys.
    """
    if not (isinstance(config, type) and issubclass(config, OptimizerConfig)):
        raise UsageError(f"the config of the optimizer {name} must extend OptimizerConfig.")
    OPTIMIZERS.add(name, build)
    OptimizerConfig.variants[name] = config
