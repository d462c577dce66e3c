"""Causal grouped-query attention, in memory that grows linearly with the sequence."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fp8train.precision.lowering import Lowering
from fp8train.sharding.layout import constrain
from fp8train.sharding.manual import per_shard

log = logging.getLogger(__name__)

BLOCK = 512  # queries whose scores are held at one time

Queries = Float[Array, "batch seq kv_heads group dim"]
Keys = Float[Array, "batch seq kv_heads dim"]


def blockwise_attention(q: Queries, k: Keys, v: Keys, lowering: Lowering) -> Queries:
    """In plain JAX. Each block's scores are recomputed in the backward pass, not saved."""
    length = q.shape[1]
    if length <= BLOCK:
        return _attend(q, k, v, 0, lowering)
    count = -(-length // BLOCK)
    padded = jnp.pad(q, [(0, 0), (0, count * BLOCK - length), (0, 0), (0, 0), (0, 0)])
    blocks = jnp.moveaxis(padded.reshape(q.shape[0], count, BLOCK, *q.shape[2:]), 1, 0)
    # Their gradients are summed over the blocks, which 16 bits would not bear.
    wide_k, wide_v = k.astype(jnp.float32), v.astype(jnp.float32)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend(block: tuple[Array, Array]) -> Array:
        queries, first = block
        queries = constrain(queries, ("batch", None, "heads", None, None))
        return _attend(queries, wide_k.astype(k.dtype), wide_v.astype(v.dtype), first, lowering)

    mixed = jax.lax.map(attend, (blocks, BLOCK * jnp.arange(count)))
    return jnp.moveaxis(mixed, 0, 1).reshape(padded.shape)[:, :length]


def _attend(q: Queries, k: Keys, v: Keys, first: Array | int, lowering: Lowering) -> Queries:
    """`first` is the position of the first query. The softmax is in float32."""
    precision = "highest" if q.dtype == jnp.float32 else None
    q, k = lowering.operand(q), lowering.operand(k)
    with jax.named_scope("scores"):
        scores = jnp.einsum(
            "bqhgd,bkhd->bhgqk", q, k, precision=precision, preferred_element_type=jnp.float32
        )
    visible = (first + jnp.arange(q.shape[1]))[:, None] >= jnp.arange(k.shape[1])[None]
    weights = jax.nn.softmax(
        jnp.where(visible[None, None, None], scores * q.shape[-1] ** -0.5, -jnp.inf)
    )
    with jax.named_scope("values"):
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v, precision=precision)


@jax.named_scope("flash")
def cudnn_attention(q: Queries, k: Keys, v: Keys) -> Queries:
    def local(q: Array, k: Array, v: Array) -> tuple[Array]:
        heads = jax.lax.collapse(q, 2, 4)
        mixed = jax.nn.dot_product_attention(heads, k, v, is_causal=True, implementation="cudnn")
        return (mixed.reshape(q.shape),)

    keys = ("batch", None, "heads", None)
    return per_shard(local, [(q, (*keys, None)), (k, keys), (v, keys)], [(q.shape, (*keys, None))])[
        0
    ]


def cudnn_compiles(device: Any, length: int, group: int, dim: int, dtype: str) -> bool:
    """Tried, not predicted: it depends on the card, the shape, and JAX's and cuDNN's versions."""
    if device.platform != "gpu" or dtype == "float32":
        return False
    placed = jax.NamedSharding(jax.sharding.Mesh([device], "one"), jax.P())
    q = jax.ShapeDtypeStruct((1, length, 1, group, dim), dtype, sharding=placed)
    k = jax.ShapeDtypeStruct((1, length, 1, dim), dtype, sharding=placed)
    gradient = jax.grad(lambda *qkv: cudnn_attention(*qkv).astype(jnp.float32).sum(), (0, 1, 2))
    try:
        jax.jit(gradient).lower(q, k, k).compile()
    except (RuntimeError, ValueError, NotImplementedError) as error:
        log.debug(f"cuDNN attention does not compile: {error}")
        return False
    return True
