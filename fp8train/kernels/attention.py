"""Causal grouped-query attention in plain JAX, in memory that grows linearly with the sequence."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from fp8train.kernels.lowering import Lowering
from fp8train.parallel.layout import constrain

BLOCK = 512  # queries whose scores are held at one time
# A long row is cut into stretches, each with a loop of its own. Four skip 3/8 of all scores.
_STRETCHES, _STRETCHED_ABOVE = 4, 2048

Queries = Float[Array, "batch seq kv_heads group dim"]
Keys = Float[Array, "batch seq kv_heads dim"]
Reach = Int[Array, "batch seq"] | None
"""How many earlier tokens each query sees: those of its document and its window. None is all."""
Sinks = Float[Array, "kv_heads group"] | None


def blockwise_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    lowering: Lowering,
    reach: Reach = None,
    window: int | None = None,
    sinks: Sinks = None,
) -> Queries:
    """Compute causal attention, `BLOCK` queries at a time. The values may be of another size."""

    def attend(queries: Queries, keys: Keys, values: Keys, visible: Array) -> Queries:
        if q.shape[1] > BLOCK:
            queries = constrain(queries, ("batch", None, "heads", None, None))
        return _attend(queries, keys, values, visible, lowering, sinks)

    return in_blocks(attend, BLOCK, q, k, v, reach, window)


def in_blocks(
    attend: Callable[..., Array],
    size: int,
    q: Array,
    k: Keys,
    v: Keys,
    reach: Reach,
    window: int | None,
) -> Array:
    """Call `attend(q, k, v, visible)` on `size` queries at a time, with the keys near enough.

    Each block is recomputed in the backward pass, so neither its scores nor its mask are saved.
    """
    length, reach = q.shape[1], within(reach, window, q)
    if length <= size:
        return attend(q, k, v, visible_keys(0, length, length, reach))
    count = -(-length // size)
    padded = jnp.pad(q, [(0, 0), (0, count * size - length), *[(0, 0)] * (q.ndim - 2)])
    blocks = jnp.moveaxis(padded.reshape(q.shape[0], count, size, *q.shape[2:]), 1, 0)
    if reach is not None:  # A padded query must see some key, or its softmax is NaN.
        reach = jnp.pad(reach, [(0, 0), (0, count * size - length)], constant_values=count * size)
    # Their gradients are summed over the blocks, which needs float32.
    wide = k.astype(jnp.float32), v.astype(jnp.float32)

    def stretch(start: int, stop: int) -> Array:
        """Attend with these blocks. They take equally many keys, and none beyond their last."""
        end = min(stop * size, length)
        span = end if window is None else min(size + window + -window % 128, end)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def one(block: tuple[Array, Array]) -> Array:
            queries, first = block
            left = 0 if span == end else jnp.clip(first + size - span, 0, end - span)
            keys, values = (
                lax.dynamic_slice_in_dim(x, left, span, 1).astype(k.dtype) for x in wide
            )
            own = None if reach is None else lax.dynamic_slice_in_dim(reach, first, size, axis=1)
            return attend(queries, keys, values, visible_keys(first - left, size, span, own))

        return lax.map(one, (blocks[start:stop], size * jnp.arange(start, stop)))

    stretches = min(count, _STRETCHES) if window is None and length > _STRETCHED_ABOVE else 1
    ends = [count * n // stretches for n in range(stretches + 1)]
    mixed = jnp.concatenate([stretch(*own) for own in itertools.pairwise(ends)])
    return lax.collapse(jnp.moveaxis(mixed, 0, 1), 1, 3)[:, :length]


def within(reach: Reach, window: int | None, q: Array) -> Reach:
    """Limit `reach` to `window`."""
    if window is None:
        return reach
    return jnp.full(q.shape[:2], window) if reach is None else jnp.minimum(reach, window)


def attention_weights(scores: Float[Array, "batch kv_heads group ..."], sinks: Sinks) -> Array:
    """Take the softmax of the scores. A head's sink is one more score, whose weight is dropped."""
    if sinks is None:
        return jax.nn.softmax(scores)
    sinks = jnp.expand_dims(sinks.astype(jnp.float32), (0, *range(3, scores.ndim)))
    return jnp.exp(scores - jnp.logaddexp(jax.nn.logsumexp(scores, -1, keepdims=True), sinks))


def visible_keys(
    first: Array | int, queries: int, keys: int, reach: Reach
) -> Bool[Array, "#batch queries keys"]:
    """Return a mask of the keys that each query sees. `first` is the first query's index."""
    behind = ((first + jnp.arange(queries))[:, None] - jnp.arange(keys)[None])[None]
    return behind >= 0 if reach is None else (behind >= 0) & (behind <= reach[:, :, None])


def _attend(
    q: Queries, k: Keys, v: Keys, visible: Array, lowering: Lowering, sinks: Sinks
) -> Queries:
    """Compute attention over the `visible` keys, with the softmax in float32."""
    precision = "highest" if q.dtype == jnp.float32 else None
    q, k = lowering.operand(q), lowering.operand(k)
    with jax.named_scope("scores"):
        scores = jnp.einsum(
            "bqhgd,bkhd->bhgqk", q, k, precision=precision, preferred_element_type=jnp.float32
        )
    scores = jnp.where(visible[:, None, None], scores * q.shape[-1] ** -0.5, -jnp.inf)
    weights = attention_weights(scores, sinks)
    with jax.named_scope("values"):
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v, precision=precision)
