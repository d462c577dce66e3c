"""Which experts each token goes to, and what keeps their loads even."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fp8train.config.model import ModelConfig

Routes = Int[Array, "batch seq layers chosen"] | None
"""The experts that each token has taken in each layer, or -1."""


class Load(NamedTuple):
    """One layer's routing, summed over its tokens. Padding counts for nothing."""

    tokens: Float[Array, "... experts"]  # that chose each expert
    probability: Float[Array, "... experts"]  # that the router gave each
    dropped: Float[Array, "... experts"]  # of its tokens, those past each one's capacity
    chosen: Int[Array, "batch seq chosen"] | None = None  # A stack of layers does not keep it.


def route(
    logits: Float[Array, "batch seq experts"],
    bias: Float[Array, "experts"] | None,
    real: Bool[Array, "batch seq"] | None,
    config: ModelConfig,
    capacity: float | None = None,
    replayed: Int[Array, "batch seq chosen"] | None = None,
) -> tuple[Int[Array, "batch seq chosen"], Float[Array, "batch seq chosen"], Load]:
    """Choose each token's experts and their gates. The `bias` moves the choice, and no gate.

    A choice of padding, or one past an expert's `capacity`, gets the number past the last expert.
    Where `replayed` is not negative, it is the choice.
    """
    assert config.experts and config.experts_per_token
    probability = jax.nn.sigmoid(logits) if config.sigmoid_router else jax.nn.softmax(logits)
    scores = probability if config.sigmoid_router else logits
    scores = jax.lax.stop_gradient(scores if bias is None else scores + bias[None, None])
    chosen = jnp.argsort(-_in_best_groups(scores, config), axis=-1)[..., : config.experts_per_token]
    chosen = chosen if replayed is None else jnp.where(replayed < 0, chosen, replayed.astype("i4"))
    if real is not None:
        chosen = jnp.where(real[..., None], chosen, config.experts)
        probability = jnp.where(real[..., None], probability, 0)
    gates = picked(probability, chosen)
    gates = gates if config.raw_gates else _shares(gates)
    gates = gates * config.gate_scale if config.gate_scale else gates
    probability = _shares(probability) if config.sigmoid_router else probability
    wanted = jax.nn.one_hot(chosen, config.experts).sum(2)
    late = jnp.zeros_like(wanted)
    if capacity:  # It holds within each row, so neither the mesh nor `accumulate` changes it.
        limit = jnp.ceil(capacity * wanted.sum((1, 2), keepdims=True) / config.experts)
        late = wanted * (wanted.cumsum(1) > limit)
        chosen = jnp.where(picked(late, chosen) > 0, config.experts, chosen)
    tokens, probability, dropped = (x.sum((0, 1)) for x in (wanted, probability, late))
    return chosen, gates, Load(tokens, probability, dropped, chosen)


def _shares(x: Array) -> Array:
    total = x.sum(-1, keepdims=True)
    return x / jnp.where(total > 0, total, 1)


def _in_best_groups(scores: Array, config: ModelConfig) -> Array:
    """Rule out the experts of all but a token's best groups. A group counts for its best two."""
    if not (config.expert_groups and config.groups_per_token):
        return scores
    grouped = scores.reshape(*scores.shape[:2], config.expert_groups, -1)
    best = jnp.argsort(-jnp.sort(grouped)[..., -2:].sum(-1))[..., : config.groups_per_token]
    kept = jax.nn.one_hot(best, config.expert_groups).sum(2) > 0
    return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)


@functools.partial(jax.checkpoint, prevent_cse=False)  # The mask is not saved.
def picked(by_expert: Array, chosen: Array) -> Array:
    """Return the entry of each of a token's chosen experts."""
    return (jax.nn.one_hot(chosen, by_expert.shape[-1]) * by_expert[:, :, None]).sum(-1)


def imbalance(load: Load, config: ModelConfig) -> Float[Array, ""]:
    """Compute Switch Transformer's balancing loss. Under even routing it is the top k."""
    assert config.experts and config.experts_per_token
    if config.balance_pooled:
        load = jax.tree.map(lambda x: x.sum(0, keepdims=True), load)
    count = jnp.maximum(load.tokens.sum(-1, keepdims=True) / config.experts_per_token, 1)
    return config.experts * (load.tokens / count * (load.probability / count)).sum(-1).mean()
