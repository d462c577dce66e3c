"""Chooses the `Updater` that a config asks for."""

from fp8train.config.schema import OptimizerConfig
from fp8train.optim.compact import Compact
from fp8train.optim.offload import Offloaded
from fp8train.optim.optimizer import Updater


def updater_for(config: OptimizerConfig, *, on_devices: bool = False) -> type[Updater]:
    """Return the config's updater. With `on_devices`, it is one that leaves the host alone."""
    if config.compact:
        return Compact
    return Offloaded if config.offload and not on_devices else Updater
