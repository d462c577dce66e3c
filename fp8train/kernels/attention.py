"""Causal grouped-query attention in plain JAX, in memory that grows linearly with the sequence."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fp8train.kernels.lowering import Lowering
from fp8train.parallel.layout import constrain

BLOCK = 512  # queries whose scores are held at one time

Queries = Float[Array, "batch seq kv_heads group dim"]
Keys = Float[Array, "batch seq kv_heads dim"]
Reach = Int[Array, "batch seq"] | None
"""How many earlier tokens each query sees: those of its document and its window. None is all."""


def blockwise_attention(
    q: Queries, k: Keys, v: Keys, lowering: Lowering, reach: Reach = None
) -> Queries:
    """Compute causal attention, `BLOCK` queries at a time.

    Each block's scores are recomputed in the backward pass, not saved.
    """
    length = q.shape[1]
    if length <= BLOCK:
        return _attend(q, k, v, visible_keys(0, length, length, reach), lowering)
    count = -(-length // BLOCK)
    padded = jnp.pad(q, [(0, 0), (0, count * BLOCK - length), (0, 0), (0, 0), (0, 0)])
    blocks = jnp.moveaxis(padded.reshape(q.shape[0], count, BLOCK, *q.shape[2:]), 1, 0)
    if reach is not None:  # A padded query must see some key, or its softmax is NaN.
        reach = jnp.pad(reach, [(0, 0), (0, count * BLOCK - length)], constant_values=count * BLOCK)
    # Their gradients are summed over the blocks, which needs float32.
    wide_k, wide_v = k.astype(jnp.float32), v.astype(jnp.float32)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend(block: tuple[Array, Array]) -> Array:
        queries, first = block
        queries = constrain(queries, ("batch", None, "heads", None, None))
        own = None if reach is None else jax.lax.dynamic_slice_in_dim(reach, first, BLOCK, axis=1)
        visible = visible_keys(first, BLOCK, length, own)
        return _attend(queries, wide_k.astype(k.dtype), wide_v.astype(v.dtype), visible, lowering)

    mixed = jax.lax.map(attend, (blocks, BLOCK * jnp.arange(count)))
    return jnp.moveaxis(mixed, 0, 1).reshape(padded.shape)[:, :length]


def visible_keys(
    first: Array | int, queries: int, keys: int, reach: Reach
) -> Bool[Array, "#batch queries keys"]:
    """Return a mask of the keys that each query sees. `first` is the first query's index."""
    behind = ((first + jnp.arange(queries))[:, None] - jnp.arange(keys)[None])[None]
    return behind >= 0 if reach is None else (behind >= 0) & (behind <= reach[:, :, None])


def _attend(q: Queries, k: Keys, v: Keys, visible: Array, lowering: Lowering) -> Queries:
    """Compute attention over the `visible` keys, with the softmax in float32."""
    precision = "highest" if q.dtype == jnp.float32 else None
    q, k = lowering.operand(q), lowering.operand(k)
    with jax.named_scope("scores"):
        scores = jnp.einsum(
            "bqhgd,bkhd->bhgqk", q, k, precision=precision, preferred_element_type=jnp.float32
        )
    weights = jax.nn.softmax(
        jnp.where(visible[:, None, None], scores * q.shape[-1] ** -0.5, -jnp.inf)
    )
    with jax.named_scope("values"):
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v, precision=precision)
