"""RMSNorm's weight, and RoPE."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from fp8train.precision.prologue import Norm


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.prologue = Norm(eps)
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Float[Array, "batch seq width"]) -> Float[Array, "batch seq width"]:
        return self.prologue.reference(x, self.weight[...])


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
