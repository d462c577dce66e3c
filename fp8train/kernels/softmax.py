"""A softmax's normalizer in one pass over the logits, where `logsumexp` makes two."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Partial = tuple[jax.Array, jax.Array]
"""The largest of some logits, and the sum of their exponentials relative to it."""


def log_sum_exp(logits: jax.Array, split: tuple[str, ...] = ()) -> jax.Array:
    """Return `logsumexp` of the last axis, which a `shard_map` may `split` over these mesh axes.

    >>> log_sum_exp(jnp.float32([[1000, 1000, -1000]])).tolist()
    [1000.6931762695312]
    """
    nothing = (np.finfo(np.float32).min, np.float32(0))
    highest, total = lax.reduce((logits, jnp.ones_like(logits)), nothing, _merge, [logits.ndim - 1])
    overall = lax.pmax(highest, split)
    return overall + jnp.log(lax.psum(total * jnp.exp(highest - overall), split))


def _merge(a: Partial, b: Partial) -> Partial:
    shrink, first = jnp.exp(-jnp.abs(a[0] - b[0])), a[0] > b[0]
    return jnp.maximum(a[0], b[0]), jnp.where(first, a[1] + b[1] * shrink, a[1] * shrink + b[1])
