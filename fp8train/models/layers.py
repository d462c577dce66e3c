"""RMSNorm's weight, RoPE, and the gate of a GELU MLP."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.config.model import ModelConfig
from fp8train.config.rope import Rope, RopeScaling
from fp8train.precision.prologue import Norm


class RMSNorm(nnx.Module):
    """RMSNorm over the last axis. A `Linear` can take it in, as its `prologue`."""

    def __init__(self, width: int, config: ModelConfig) -> None:
        self.prologue, self.offset = Norm(config.norm_eps), config.norm_offset
        fill = jnp.zeros if self.offset else jnp.ones
        self.weight = nnx.Param(fill(width, jnp.float32), role="gain")

    @property
    def gain(self) -> Float[Array, "width"]:
        return 1 + self.weight[...].astype(jnp.float32) if self.offset else self.weight[...]

    def __call__(self, x: Float[Array, "batch seq width"]) -> Float[Array, "batch seq width"]:
        return self.prologue.reference(x, self.gain)


@functools.partial(jax.checkpoint, prevent_cse=False)  # Only the narrow input is saved.
def geglu(gate_up: Float[Array, "batch seq 2 mlp"]) -> Float[Array, "batch seq mlp"]:
    """Multiply the gate's GELU, in its tanh approximation, by the other half."""
    gate, up = jnp.unstack(gate_up.astype(jnp.float32), axis=2)
    return (jax.nn.gelu(gate, approximate=True) * up).astype(gate_up.dtype)


def rotations(
    positions: Int[Array, "batch seq"], dim: int, rope: Rope, gain: float = 1.0
) -> tuple[Float[Array, "batch seq half"], Float[Array, "batch seq half"]]:
    """Return the cosine and sine of each token's angle for each pair of features, times `gain`."""
    frequencies = jnp.asarray(_frequencies(dim // 2, *rope), jnp.float32)
    angles = jnp.outer(positions.astype(jnp.float32), frequencies)
    angles = angles.reshape(*positions.shape, dim // 2)
    gain *= rope.scaling.gain if rope.scaling else 1
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return (cos, sin) if gain == 1 else (cos * gain, sin * gain)


def rotate(
    x: Float[Array, "batch seq *heads dim"],
    positions: Int[Array, "#batch seq"],
    rope: Rope,
    gain: float = 1.0,
) -> Array:
    """Rotate feature i with feature i + dim // 2, as Hugging Face's Llama does, and apply `gain`.

    The last feature of an odd `dim` has no partner, and is not rotated.
    """
    half = x.shape[-1] // 2
    tables = rotations(positions, x.shape[-1], rope, gain)
    cos, sin = (jnp.expand_dims(table, range(2, x.ndim - 1)) for table in tables)
    a, b, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
    rest = rest if gain == 1 else rest * gain
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def _frequencies(count: int, theta: float, scaling: RopeScaling | None) -> np.ndarray:
    """Return the speed at which each pair of features turns, in radians a token."""
    plain = theta ** (-np.arange(count) / max(count, 1))
    if scaling is None:
        return plain
    kept = np.zeros(count)  # the share of each speed that is not slowed
    if scaling.kind == "llama3":
        turns = (scaling.original_context or 0) * plain / (2 * np.pi)
        bounds = np.array([scaling.low_freq_factor, scaling.high_freq_factor])
        kept = np.interp(turns, bounds, [0, 1])
    elif scaling.kind == "yarn":
        kept = _kept_by_yarn(count, theta, scaling)
    return plain * (kept + (1 - kept) / scaling.factor)


def _kept_by_yarn(count: int, theta: float, scaling: RopeScaling) -> np.ndarray:
    """Return the share of each pair's speed that YaRN keeps, with the bounds of `transformers`."""

    def pair_that_makes(turns: float) -> float:
        return count * math.log((scaling.original_context or 0) / (2 * math.pi * turns), theta)

    first, last = pair_that_makes(scaling.beta_fast or 32), pair_that_makes(scaling.beta_slow or 1)
    if scaling.truncate is not False:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    return 1 - np.clip((np.arange(count) - first) / (last - first or 1e-3), 0, 1)
