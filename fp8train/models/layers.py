"""The parts of a model that stay wide: RMSNorm, SwiGLU, RoPE, attention and the loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.precision.lowering import Lowering


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.eps = eps
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Float[Array, "batch seq width"]) -> Float[Array, "batch seq width"]:
        # The backward pass recomputes the float32 steps, so that only the narrow input is saved.
        norm = jax.checkpoint(functools.partial(_rms_norm, eps=self.eps), prevent_cse=False)
        return norm(x, self.weight[...])


def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * weight[None, None]).astype(x.dtype)


@jax.custom_vjp
def swiglu(gate_up: Float[Array, "batch seq 2 mlp"]) -> Float[Array, "batch seq mlp"]:
    gate, up = jnp.unstack(gate_up.astype(jnp.float32), axis=2)
    return (jax.nn.silu(gate) * up).astype(gate_up.dtype)


def _swiglu_backward(gate_up: Array, g: Array) -> tuple[Array]:
    """Selects between the two halves, where autodiff concatenates them: slow on a CPU."""
    gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=2)
    sigmoid = jax.nn.sigmoid(gate)
    is_gate = jnp.arange(2).reshape(1, 1, 2, 1) == 0
    slope = sigmoid * jnp.where(is_gate, up * (1 + gate * (1 - sigmoid)), gate)
    return ((g.astype(jnp.float32)[:, :, None] * slope).astype(gate_up.dtype),)


swiglu.defvjp(lambda gate_up: (swiglu(gate_up), gate_up), _swiglu_backward)


def rope(x: Float[Array, "batch seq *heads dim"], theta: float) -> Array:
    """Rotate feature i with feature i + dim // 2, as Hugging Face's Llama does.

    The last feature of an odd `dim` has no partner, and passes through.
    """
    length, half = x.shape[1], x.shape[-1] // 2
    frequencies = jnp.asarray(theta ** (-np.arange(half) / max(half, 1)), jnp.float32)
    angles = jnp.outer(jnp.arange(length, dtype=jnp.float32), frequencies)
    angles = angles.reshape(1, length, *(1,) * (x.ndim - 3), half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def causal_attention(
    q: Float[Array, "batch seq kv_heads group dim"],
    k: Float[Array, "batch seq kv_heads dim"],
    v: Float[Array, "batch seq kv_heads dim"],
    lowering: Lowering,
) -> Float[Array, "batch seq kv_heads group dim"]:
    """Grouped-query attention, with the softmax in float32."""
    precision = "highest" if q.dtype == jnp.float32 else None
    q, k = lowering.operand(q), lowering.operand(k)
    with jax.named_scope("scores"):
        scores = jnp.einsum(
            "bqhgd,bkhd->bhgqk", q, k, precision=precision, preferred_element_type=jnp.float32
        )
    visible = jnp.tri(q.shape[1], dtype=bool)[None, None, None]
    weights = jax.nn.softmax(jnp.where(visible, scores * q.shape[-1] ** -0.5, -jnp.inf))
    with jax.named_scope("values"):
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v, precision=precision)


def cross_entropy(
    logits: Float[Array, "batch seq classes"], targets: Int[Array, "batch seq"]
) -> Float[Array, "batch seq"]:
    """In nats. A mask picks the target: an index would gather the logits over their shards."""
    is_target = targets[:, :, None] == jnp.arange(logits.shape[-1])[None, None]
    return jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=is_target)
