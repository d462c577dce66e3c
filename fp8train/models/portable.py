"""The names and shapes under which weights are stored. No fusion shows in them."""

import jax
import jax.numpy as jnp

from fp8train.sharding.layout import Axes

Arrays = dict[str, jax.Array]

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


def to_portable(weights: Arrays) -> Arrays:
    """A model's weights, or arrays shaped like them, as they are stored."""
    if "embedding" not in weights:  # An MLP fuses nothing.
        return weights
    rest = dict(weights)
    qkv = rest.pop("layers.attention.qkv.kernel")
    out = rest.pop("layers.attention.out.kernel")
    gate, up = jnp.unstack(rest.pop("layers.mlp.gate_up.kernel"), axis=2)
    down = rest.pop("layers.mlp.down.kernel")
    return rest | {
        "layers.attention.q": jax.lax.collapse(qkv[..., :-2, :], 2, 4),
        "layers.attention.k": qkv[..., -2, :],
        "layers.attention.v": qkv[..., -1, :],
        "layers.attention.out": jax.lax.collapse(out, 1, 3),
        "layers.mlp.gate": gate,
        "layers.mlp.up": up,
        "layers.mlp.down": down,
    }


def from_portable(stored: Arrays) -> Arrays:
    """The inverse of `to_portable`."""
    if "embedding" not in stored:
        return stored
    rest = dict(stored)
    q, k, v, out = (rest.pop(f"layers.attention.{name}") for name in ("q", "k", "v", "out"))
    gate, up, down = (rest.pop(f"layers.mlp.{name}") for name in ("gate", "up", "down"))
    layers, width, kv_heads, head_dim = k.shape
    grouped = q.reshape(layers, width, kv_heads, -1, head_dim)
    return rest | {
        "layers.attention.qkv.kernel": jnp.concatenate(
            [grouped, k[..., None, :], v[..., None, :]], axis=3
        ),
        "layers.attention.out.kernel": out.reshape(layers, kv_heads, -1, head_dim, width),
        "layers.mlp.gate_up.kernel": jnp.stack([gate, up], axis=2),
        "layers.mlp.down.kernel": down,
    }
