"""RMSNorm's weight, and RoPE."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.config.model import RopeScaling
from fp8train.precision.prologue import Norm


class RMSNorm(nnx.Module):
    """RMSNorm over the last axis. A `Linear` can take it in, as its `prologue`."""

    def __init__(self, width: int, eps: float) -> None:
        self.prologue = Norm(eps)
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Float[Array, "batch seq width"]) -> Float[Array, "batch seq width"]:
        return self.prologue.reference(x, self.weight[...])


def rotations(
    positions: Int[Array, "batch seq"], dim: int, theta: float, scaling: RopeScaling | None
) -> tuple[Float[Array, "batch seq half"], Float[Array, "batch seq half"]]:
    """The cosine and the sine of each token's angle, for each pair of a head's features."""
    frequencies = jnp.asarray(_frequencies(dim // 2, theta, scaling), jnp.float32)
    angles = jnp.outer(positions.astype(jnp.float32), frequencies).reshape(
        *positions.shape, dim // 2
    )
    return jnp.cos(angles), jnp.sin(angles)


def rope(
    x: Float[Array, "batch seq *heads dim"],
    theta: float,
    scaling: RopeScaling | None = None,
    positions: Int[Array, "batch seq"] | None = None,
) -> Array:
    """Rotate feature i with feature i + dim // 2, as Hugging Face's Llama does.

    The last feature of an odd `dim` has no partner, and passes through.
    """
    half = x.shape[-1] // 2
    positions = jnp.arange(x.shape[1])[None] if positions is None else positions
    tables = rotations(positions, x.shape[-1], theta, scaling)
    cos, sin = (jnp.expand_dims(table, range(2, x.ndim - 1)) for table in tables)
    a, b, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def _frequencies(count: int, theta: float, scaling: RopeScaling | None) -> np.ndarray:
    """The speed at which each pair of features turns, in radians a token."""
    plain = theta ** (-np.arange(count) / max(count, 1))
    if scaling is None:
        return plain
    turns = scaling.original_context * plain / (2 * np.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return plain * (kept + (1 - kept) / scaling.factor)
