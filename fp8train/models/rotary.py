"""RoPE, the rotary position embedding, under each kind of scaling."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from fp8train.config.rope import Rope, RopeScaling
from fp8train.models.packed import Places

Table = Float[Array, "batch seq half"]


def rotations(
    x: Array, places: Places, dim: int, rope: Rope, gain: float = 1.0
) -> tuple[Table, Table]:
    """Return the cosine and sine of each token's angle for each pair of features, times `gain`."""
    positions, scaling = places.positions_in(x), rope.scaling

    def turned(frequencies: np.ndarray) -> Table:
        angles = jnp.outer(positions.astype(jnp.float32), jnp.asarray(frequencies, jnp.float32))
        return angles.reshape(*positions.shape, dim // 2)

    angles = turned(_frequencies(dim // 2, rope.theta, scaling))
    if scaling and scaling.long_factor:
        slowed = _frequencies(dim // 2, rope.theta, None) / scaling.long_factor
        is_long = places.lengths_in(x)[..., None] > (scaling.original_context or 0)
        angles = jnp.where(is_long, turned(slowed), angles)
    gain *= scaling.gain if scaling else 1
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return (cos, sin) if gain == 1 else (cos * gain, sin * gain)


def rotate(
    x: Float[Array, "batch seq *heads dim"], places: Places, rope: Rope, gain: float = 1.0
) -> Array:
    """Rotate the first features of each head, and apply `gain` to all.

    Feature i goes with feature i + half, as in Hugging Face's Llama. An odd last one stays.
    """
    if rope.dims == 0:
        return x if gain == 1 else (x.astype(jnp.float32) * gain).astype(x.dtype)
    half = (rope.dims or x.shape[-1]) // 2
    tables = rotations(x, places, 2 * half, rope, gain)
    cos, sin = (jnp.expand_dims(table, range(2, x.ndim - 1)) for table in tables)
    a, b, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
    rest = rest if gain == 1 else rest * gain
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def _frequencies(count: int, theta: float, scaling: RopeScaling | None) -> np.ndarray:
    """Return the speed at which each pair of features turns, in radians a token."""
    plain = theta ** (-np.arange(count) / max(count, 1))
    if scaling is None:
        return plain
    if scaling.short_factor:
        return plain / scaling.short_factor
    kept = np.zeros(count)  # the share of each speed that is not slowed
    if scaling.kind == "llama3":
        turns = (scaling.original_context or 0) * plain / (2 * np.pi)
        bounds = np.array([scaling.low_freq_factor, scaling.high_freq_factor])
        kept = np.interp(turns, bounds, [0, 1])
    elif scaling.kind == "yarn":
        kept = _kept_by_yarn(count, theta, scaling)
    elif scaling.share:
        plain[int(scaling.share * count) :] = 0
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
