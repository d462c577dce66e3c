"""The same decoder and AdamW step in plain JAX, with no trainer: the benchmarks' baseline."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.linen import fp8_ops

from fp8train.config.schema import ModelConfig

_FLAX_DOT = fp8_ops.Fp8DirectDotGeneralOp()
_LAST_BY_FIRST = (((2,), (0,)), ((), ()))


def plain_step(
    model: ModelConfig, rows: jax.Array, *, flax_fp8: bool, scan: bool
) -> Callable[[], jax.Array]:
    """A function that trains one step in bf16, or with Flax's FP8 op in the blocks."""
    assert model.mlp_width and model.vocab_size
    width, heads = model.width, model.heads
    shapes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "gate_up": (width, 2 * model.mlp_width),
        "down": (model.mlp_width, width),
    }
    keys = iter(jax.random.split(jax.random.key(0), 4 * model.layers + 2))

    def normal(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    def new_layer() -> dict[str, jax.Array]:
        matrices = {name: normal(*shape) for name, shape in shapes.items()}
        return matrices | {"norm1": jnp.ones(width), "norm2": jnp.ones(width)}

    def new_scales() -> dict[str, Any]:
        x, w = jnp.ones((1, 1, 1), jnp.bfloat16), jnp.ones((1, 1), jnp.bfloat16)
        sites = shapes if flax_fp8 else ()
        return {name: _FLAX_DOT.init(jax.random.key(0), x, w, _LAST_BY_FIRST) for name in sites}

    def per_layer(create: Callable[[], Any]) -> Any:
        layers = [create() for _ in range(model.layers)]
        return jax.tree.map(lambda *x: jnp.stack(x), *layers) if scan else layers

    def block(x: jax.Array, layer: tuple[Any, Any]) -> tuple[jax.Array, None]:
        w, scales = layer

        def dense(name: str, x: jax.Array) -> Any:
            kernel = w[name].astype(x.dtype)
            return (
                _FLAX_DOT.apply(scales[name], x, kernel, _LAST_BY_FIRST) if scales else x @ kernel
            )

        qkv = dense("qkv", _norm(x, w["norm1"])).reshape(*x.shape[:2], 3, heads, -1)
        q, k, v = jnp.unstack(qkv, axis=2)
        mixed = jax.nn.dot_product_attention(_rope(q), _rope(k), v, is_causal=True)
        x += dense("out", mixed.reshape(x.shape))
        gate, up = jnp.split(dense("gate_up", _norm(x, w["norm2"])), 2, axis=-1)
        return x + dense("down", jax.nn.silu(gate) * up), None

    def loss(weights: Any, scales: Any, rows: jax.Array) -> jax.Array:
        x = weights["embedding"][rows[:, :-1]].astype(jnp.bfloat16)
        if scan:
            x, _ = jax.lax.scan(block, x, (weights["layers"], scales))
        else:
            for layer in zip(weights["layers"], scales, strict=True):
                x, _ = block(x, layer)
        logits = _norm(x, weights["norm"]) @ weights["head"].astype(x.dtype)
        return optax.softmax_cross_entropy_with_integer_labels(
            logits.astype(jnp.float32), rows[:, 1:]
        ).mean()

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, b2=0.95))

    def update(state: Any, rows: jax.Array) -> tuple[Any, jax.Array]:
        weights, moments, scales = state
        # Flax returns the next scales as the gradient of the present ones.
        value, (grads, scales) = jax.value_and_grad(loss, (0, 1))(weights, scales, rows)
        updates, moments = optimizer.update(grads, moments, weights)
        return (optax.apply_updates(weights, updates), moments, scales), value

    weights = {
        "embedding": normal(model.vocab_size, width),
        "layers": per_layer(new_layer),
        "norm": jnp.ones(width),
        "head": normal(width, model.vocab_size),
    }
    state = (weights, optimizer.init(weights), per_layer(new_scales))
    jitted = jax.jit(update, donate_argnums=0)

    def step() -> jax.Array:
        nonlocal state
        state, value = jitted(state, rows)
        return value

    return step


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * gain).astype(x.dtype)


def _rope(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 10_000.0 ** (-jnp.arange(half) / half)
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
