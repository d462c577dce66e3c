"""Causal grouped-query attention in plain JAX, in memory that grows linearly with the sequence.

The keys may be several times as many as the queries, in every form of attention. The queries are
then a *stripe* of the row: each stands at the last of `stride` keys.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from fp8train.kernels.lowering import Lowering
from fp8train.parallel.layout import constrain

BLOCK = 512  # queries whose scores are held at one time
# A long row is cut into stretches, each with a loop of its own. Four skip 3/8 of all scores.
_STRETCHES, _STRETCHED_ABOVE = 4, 2048

ATTENDED = "attended"
"""Names what attention's forward pass gives, for a remat policy that saves it."""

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

    return checkpoint_name(in_blocks(attend, BLOCK, q, k, v, reach, window), ATTENDED)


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
    stride = k.shape[1] // length
    if length <= size:
        return attend(q, k, v, visible_keys(0, length, k.shape[1], reach, stride))
    count = -(-length // size)
    padded = jnp.pad(q, [(0, 0), (0, count * size - length), *[(0, 0)] * (q.ndim - 2)])
    blocks = jnp.moveaxis(padded.reshape(q.shape[0], count, size, *q.shape[2:]), 1, 0)
    if reach is not None:  # A padded query must see some key, or its softmax is NaN.
        every = count * size * stride
        reach = jnp.pad(reach, [(0, 0), (0, count * size - length)], constant_values=every)
    # Their gradients are summed over the blocks, which needs float32.
    wide = k.astype(jnp.float32), v.astype(jnp.float32)

    def stretch(start: int, stop: int) -> Array:
        """Attend with these blocks. They take equally many keys, and none beyond their last."""
        end, covered = min(stop * size, length) * stride, size * stride
        span = end if window is None else min(covered + window + -window % 128, end)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def one(block: tuple[Array, Array]) -> Array:
            queries, first = block
            begin = first if stride == 1 else first * stride
            left = 0 if span == end else jnp.clip(begin + covered - span, 0, end - span)
            keys, values = (
                lax.dynamic_slice_in_dim(x, left, span, 1).astype(k.dtype) for x in wide
            )
            own = None if reach is None else lax.dynamic_slice_in_dim(reach, first, size, axis=1)
            visible = visible_keys(begin - left, size, span, own, stride)
            return attend(queries, keys, values, visible)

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


def key_at(query: Any, stride: int) -> Any:
    """Return the index of the key at which a query stands."""
    return query if stride == 1 else query * stride + (stride - 1)


def visible_keys(
    first: Array | int, queries: int, keys: int, reach: Reach, stride: int = 1
) -> Bool[Array, "#batch queries keys"]:
    """Return a mask of the keys that each query sees. The queries begin at the key `first`."""
    places = first + key_at(jnp.arange(queries), stride)
    behind = (places[:, None] - jnp.arange(keys)[None])[None]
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
