"""Plain stochastic gradient descent."""

import optax

from fp8train.config.schema import OptimizerConfig
from fp8train.optim.registry import register_optimizer
from fp8train.optim.roles import decay_mask


def sgd(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Build SGD with weight decay, and no momentum."""
    decay = optax.add_decayed_weights(config.weight_decay, decay_mask)
    return optax.chain(decay, optax.scale_by_learning_rate(schedule))


register_optimizer("sgd", sgd)
