"""The wide, parameter-light parts of a decoder: RMSNorm, RoPE and attention."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.eps = eps
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Float[Array, "batch seq width"]) -> Float[Array, "batch seq width"]:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.weight[None, None]).astype(x.dtype)


def rope(x: Float[Array, "batch seq *heads dim"], theta: float) -> Array:
    """Rotate feature i with feature i + dim // 2, as Hugging Face's Llama does.

    The last feature of an odd `dim` has no partner, and passes through.
    """
    length, half = x.shape[1], x.shape[-1] // 2
    frequencies = (theta ** (-np.arange(half) / max(half, 1))).astype(np.float32)
    angles = jnp.outer(jnp.arange(length, dtype=jnp.float32), frequencies)
    angles = angles.reshape(1, length, *(1,) * (x.ndim - 3), half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def causal_attention(
    q: Float[Array, "batch seq kv_heads group dim"],
    k: Float[Array, "batch seq kv_heads dim"],
    v: Float[Array, "batch seq kv_heads dim"],
) -> Float[Array, "batch seq kv_heads group dim"]:
    """Grouped-query attention, with the softmax in float32."""
    precision = "highest" if q.dtype == jnp.float32 else None
    with jax.named_scope("scores"):
        scores = jnp.einsum(
            "bqhgd,bkhd->bhgqk", q, k, precision=precision, preferred_element_type=jnp.float32
        )
    visible = jnp.tri(q.shape[1], dtype=bool)[None, None, None]
    weights = jax.nn.softmax(jnp.where(visible, scores * q.shape[-1] ** -0.5, -jnp.inf))
    with jax.named_scope("values"):
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v, precision=precision)
