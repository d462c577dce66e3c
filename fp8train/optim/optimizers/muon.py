"""Muon on the blocks' matrices, and AdamW on all other weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fp8train.config.schema import MuonConfig
from fp8train.optim.optimizer import ModelInfo
from fp8train.optim.orthogonal import orthogonalized
from fp8train.optim.registry import register_optimizer
from fp8train.optim.roles import decay_mask, role_of

ORTHOGONALIZED = ("matrix", "adapter")
"""The roles of the weights that Muon itself trains."""


class MuonState(NamedTuple):
    """Each weight's first moment, and the second of those that AdamW trains."""

    count: jax.Array  # type: ignore[assignment]
    mu: dict[str, jax.Array]
    nu: dict[str, jax.Array | None]


def is_matrix(name: str) -> bool:
    """Return whether a weight is a block's projection or an adapter. A router is neither."""
    return role_of(name) in ORTHOGONALIZED


def muon(config: MuonConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Build Muon: Nesterov momentum, orthogonalized, and scaled as Moonshot's Moonlight does."""
    adam = optax.scale_by_adam(config.b1, config.b2, config.eps)
    decay = optax.add_decayed_weights(config.weight_decay, decay_mask)

    def init(weights: Any) -> MuonState:
        nu = {name: None if is_matrix(name) else jnp.zeros_like(x) for name, x in weights.items()}
        return MuonState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(weights), nu)

    def update(
        grads: Any, state: Any, params: Any, *, model: ModelInfo, **_: Any
    ) -> tuple[Any, Any]:
        some, mu, nu = (
            {name: x for name, x in own.items() if not is_matrix(name)}
            for own in (grads, state.mu, state.nu)
        )
        directions: Any
        after: Any
        directions, after = adam.update(some, optax.ScaleByAdamState(state.count, mu, nu))
        mu = dict(after.mu)
        for name in filter(is_matrix, grads):
            mu[name] = config.momentum * state.mu[name] + grads[name]
            ahead = (grads[name] + config.momentum * mu[name]).astype(model.dtype)
            unit = orthogonalized(ahead, model.parameters[name], config.iterations, model.lowering)
            directions[name] = config.update_rms * unit.astype(jnp.float32)
        directions, _state = decay.update(directions, decay.init(params), params)
        after = MuonState(after.count, mu, state.nu | after.nu)
        return optax.tree.scale(-schedule(state.count), directions), after

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


register_optimizer("muon", muon, MuonConfig)
