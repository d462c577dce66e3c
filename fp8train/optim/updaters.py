"""Chooses the `Updater` that a config asks for."""

from fp8train.config.schema import OptimizerConfig
from fp8train.optim.offload import Offloaded
from fp8train.optim.updater import Updater


def updater_for(config: OptimizerConfig) -> type[Updater]:
    return Offloaded if config.offload else Updater
