"""AdamW."""

from typing import Any

import optax

from fp8train.config.schema import OptimizerConfig
from fp8train.optim.registry import register_optimizer
from fp8train.optim.roles import decay_mask


def adamw(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Build `optax.adamw` with Adam's state alone, whose paths are the names in checkpoints."""
    adam = optax.scale_by_adam(config.b1, config.b2, config.eps)
    decay = optax.add_decayed_weights(config.weight_decay, decay_mask)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        directions, after = adam.update(grads, state)
        directions, _ = decay.update(directions, decay.init(params), params)
        return optax.tree.scale(-schedule(state.count), directions), after

    return optax.GradientTransformation(adam.init, update)  # type: ignore[arg-type]


register_optimizer("adamw", adamw)
