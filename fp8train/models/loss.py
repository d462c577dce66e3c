"""Cross-entropy, whole or in chunks of the vocabulary."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fp8train.sharding.layout import constrain

CHUNK = 16_384  # tokens of the vocabulary whose logits are held at one time


def cross_entropy(
    logits: Float[Array, "batch seq classes"], targets: Int[Array, "batch seq"]
) -> Float[Array, "batch seq"]:
    """In nats."""
    return jax.nn.logsumexp(logits, axis=-1) - _pick(logits, targets)


def chunked_cross_entropy(
    project: Callable[[Array, Array], Array],
    x: Float[Array, "batch seq width"],
    head: Float[Array, "width vocab"],
    targets: Int[Array, "batch seq"],
) -> Float[Array, "batch seq"]:
    """Of the logits `project(x, head)`, which the backward pass recomputes chunk by chunk.

    Cutting the vocabulary, not the sequence, lets each part of the head cross the mesh only once.
    """
    width, vocab = head.shape
    count = -(-vocab // CHUNK)
    if count == 1:
        return cross_entropy(project(x, head), targets)
    size = -(-vocab // (16 * count)) * 16
    chunks = jnp.pad(head, ((0, 0), (0, count * size - vocab))).reshape(width, count, size)
    chunks = constrain(jnp.moveaxis(chunks, 1, 0), ("hidden", "vocab"))
    x = x.astype(jnp.float32)  # Its gradient is summed over the chunks.

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def score(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        columns, first = chunk
        logits = project(x, columns)
        real = (first + jnp.arange(size) < vocab)[None, None]
        return jax.nn.logsumexp(jnp.where(real, logits, -jnp.inf), -1), _pick(
            logits, targets - first
        )

    totals, picked = jax.lax.map(score, (chunks, size * jnp.arange(count)))
    return jax.nn.logsumexp(totals, axis=0) - picked.sum(axis=0)


def _pick(logits: Array, targets: Array) -> Array:
    """By a mask: an index would gather the logits over their shards."""
    is_target = targets[:, :, None] == jnp.arange(logits.shape[-1])[None, None]
    return jnp.sum(logits, axis=-1, where=is_target)
