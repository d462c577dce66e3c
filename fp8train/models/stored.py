"""The names and shapes under which weights are stored. No fusion shows in them."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.models.skeleton import Arrays
from fp8train.parallel.layout import Axes, Layout

Read = Callable[[str, int | None], np.ndarray | jax.Array]
"""Gives a stored weight by its name; or, for one under "layers.", that of one layer."""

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
    """Any of a model's weights, or arrays shaped like them, as they are stored."""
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
    if (out := rest.pop("layers.attention.out.kernel", None)) is not None:
        rest["layers.attention.out"] = jax.lax.collapse(out, 1, 3)
    if (down := rest.pop("layers.mlp.down.kernel", None)) is not None:
        rest["layers.mlp.down"] = down
    return rest


def from_portable(stored: Arrays, kv_heads: int | None = None) -> Arrays:
    """The inverse of `to_portable`. It also takes one layer's arrays, with no layer axis.

    `kv_heads` is needed only if the keys' projection is not among them.
    """
    rest = dict(stored)
    if "layers.attention.k" in rest:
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
    if (out := rest.pop("layers.attention.out", None)) is not None:
        shape = (*out.shape[:-3], kv_heads, -1, *out.shape[-2:])
        rest["layers.attention.out.kernel"] = out.reshape(shape)
    if (down := rest.pop("layers.mlp.down", None)) is not None:
        rest["layers.mlp.down.kernel"] = down
    return rest


def shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Of a resolved model's stored weights. Those under "layers." are a layer's."""
    assert model.vocab_size and model.kv_heads and model.head_dim and model.mlp_width
    width, mlp = (model.width,), (model.mlp_width,)
    queries, keys = (model.heads, model.head_dim), (model.kv_heads, model.head_dim)
    projections = {
        "attention.q": (width, queries, model.qkv_bias),
        "attention.k": (width, keys, model.qkv_bias),
        "attention.v": (width, keys, model.qkv_bias),
        "attention.out": (queries, width, model.out_bias),
        "mlp.gate": (width, mlp, model.mlp_bias),
        "mlp.up": (width, mlp, model.mlp_bias),
        "mlp.down": (mlp, width, model.mlp_bias),
    }
    layer: dict[str, tuple[int, ...]] = {"attention_norm.weight": width, "mlp_norm.weight": width}
    for name, (inputs, outputs, biased) in projections.items():
        layer |= {name: inputs + outputs} | ({f"{name}.bias": outputs} if biased else {})
    if model.qk_norm:
        layer |= {f"attention.{name}_norm.weight": (model.head_dim,) for name in "qk"}
    return (
        {"embedding": (model.vocab_size, model.width)}
        | {f"layers.{name}": shape for name, shape in layer.items()}
        | {"final_norm.weight": width}
        | ({} if model.tie_embeddings else {"head": (model.width, model.vocab_size)})
    )


def reader(stored: Arrays) -> Read:
    return lambda name, layer: stored[name] if layer is None else stored[name][layer]


def place(read: Read, name: str, layer: int | None, layout: Layout) -> jax.Array:
    """One tensor, sent to its shards."""
    tensor = read(name, layer)
    return jax.device_put(tensor, layout.sharding(AXES.get(name, ()), tensor.shape))


def stack(read: Read, model: ModelConfig, layout: Layout, names: Iterable[str] = ()) -> Arrays:
    """These weights, or all, as float32 in their shards. The host holds one tensor at a time."""

    def put(whole: jax.Array, tensor: jax.Array, index: Any) -> jax.Array:
        return whole.at[index].set(tensor.astype(whole.dtype))

    stored, every = {}, shapes(model)
    for name in names or every:
        shape = every[name]
        if not name.startswith("layers."):
            stored[name] = place(read, name, None, layout).astype(jnp.float32)
            continue
        sharding = layout.sharding(AXES.get(name, ()), (model.layers, *shape))
        whole = jnp.zeros((model.layers, *shape), jnp.float32, device=sharding)
        fill = layout.jit(put, out_shardings=sharding, donate_argnums=0)
        for layer in range(model.layers):
            # Unless the host waits, it reads ahead, and holds every tensor that is in flight.
            whole = fill(whole, place(read, name, layer, layout), layer).block_until_ready()
        stored[name] = whole
    return stored
