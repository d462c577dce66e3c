"""An optimizer: Optax's Lion, with a key of its own.

fp8train train 'plugins=[examples.plugins.lion]' optimizer.name=lion optimizer.lr=3e-4
"""

from dataclasses import dataclass
from typing import Literal

import optax

import fp8train


@dataclass(frozen=True)
class LionConfig(fp8train.OptimizerConfig):
    momentum_dtype: Literal["float32", "bfloat16"] = "float32"


def lion(config: LionConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.lion(
        schedule,
        config.b1,
        config.b2,
        config.momentum_dtype,
        config.weight_decay,
        fp8train.decay_mask,
    )


fp8train.register_optimizer("lion", lion, LionConfig)
