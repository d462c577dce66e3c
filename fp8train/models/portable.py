"""The names and shapes under which weights are stored. No fusion shows in them."""

import jax
import jax.numpy as jnp

from fp8train.models.skeleton import Arrays
from fp8train.sharding.layout import Axes

AXES: dict[str, Axes] = {
    "embedding": ("vocab", "hidden"),
    "layers.attention.q": ("hidden", "heads", None),
    "layers.attention.k": ("hidden", "heads", None),
    "layers.attention.v": ("hidden", "heads", None),
    "layers.attention.out": ("heads", None, "hidden"),
    "layers.mlp.gate": ("hidden", "mlp"),
    "layers.mlp.up": ("hidden", "mlp"),
    "layers.mlp.down": ("mlp", "hidden"),
    "head": ("hidden", "vocab"),
}

# A fused projection's kernel and bias split alike. These are their endings, fused and stored.
_ENDINGS = {".kernel": "", ".bias": ".bias"}


def to_portable(weights: Arrays) -> Arrays:
    """A model's weights, or arrays shaped like them, as they are stored."""
    if "embedding" not in weights:  # An MLP fuses nothing.
        return weights
    rest = dict(weights)
    for fused, ending in _ENDINGS.items():
        if (qkv := rest.pop(f"layers.attention.qkv{fused}", None)) is not None:
            queries = jax.lax.collapse(qkv[..., :-2, :], qkv.ndim - 3, qkv.ndim - 1)
            rest[f"layers.attention.q{ending}"] = queries
            rest[f"layers.attention.k{ending}"] = qkv[..., -2, :]
            rest[f"layers.attention.v{ending}"] = qkv[..., -1, :]
        if (gate_up := rest.pop(f"layers.mlp.gate_up{fused}", None)) is not None:
            gate, up = jnp.unstack(gate_up, axis=-2)
            rest |= {f"layers.mlp.gate{ending}": gate, f"layers.mlp.up{ending}": up}
    rest["layers.attention.out"] = jax.lax.collapse(rest.pop("layers.attention.out.kernel"), 1, 3)
    rest["layers.mlp.down"] = rest.pop("layers.mlp.down.kernel")
    return rest


def from_portable(stored: Arrays) -> Arrays:
    """The inverse of `to_portable`. It also takes one layer's arrays, with no layer axis."""
    if "layers.attention.k" not in stored:
        return stored
    rest = dict(stored)
    kv_heads = rest["layers.attention.k"].shape[-2]
    for fused, ending in _ENDINGS.items():
        if f"layers.attention.q{ending}" in rest:
            q, k, v = (rest.pop(f"layers.attention.{name}{ending}") for name in "qkv")
            grouped = q.reshape(*k.shape[:-1], -1, k.shape[-1])
            parts = [grouped, k[..., None, :], v[..., None, :]]
            rest[f"layers.attention.qkv{fused}"] = jnp.concatenate(parts, axis=-2)
        if f"layers.mlp.gate{ending}" in rest:
            halves = [rest.pop(f"layers.mlp.{name}{ending}") for name in ("gate", "up")]
            rest[f"layers.mlp.gate_up{fused}"] = jnp.stack(halves, axis=-2)
    out, down = rest.pop("layers.attention.out"), rest.pop("layers.mlp.down")
    return rest | {
        "layers.attention.out.kernel": out.reshape(*out.shape[:-3], kv_heads, -1, *out.shape[-2:]),
        "layers.mlp.down.kernel": down,
    }
