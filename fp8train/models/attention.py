"""Causal grouped-query attention, in memory that grows linearly with the sequence."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fp8train.analysis.paper import PaperDevice, PaperLayout, paper_attention
from fp8train.precision.lowering import Lowering
from fp8train.sharding.layout import Axes, active_layout, constrain
from fp8train.sharding.manual import per_shard

log = logging.getLogger(__name__)

BLOCK = 512  # queries whose scores are held at one time

Queries = Float[Array, "batch seq kv_heads group dim"]
Keys = Float[Array, "batch seq kv_heads dim"]
Reach = Int[Array, "batch seq"] | None
"""How many earlier tokens each query sees: those of its document and its window. None is all."""


def blockwise_attention(
    q: Queries, k: Keys, v: Keys, lowering: Lowering, reach: Reach = None
) -> Queries:
    """In plain JAX. Each block's scores are recomputed in the backward pass, not saved."""
    length = q.shape[1]
    if length <= BLOCK:
        return _attend(q, k, v, _visible(0, length, length, reach), lowering)
    count = -(-length // BLOCK)
    padded = jnp.pad(q, [(0, 0), (0, count * BLOCK - length), (0, 0), (0, 0), (0, 0)])
    blocks = jnp.moveaxis(padded.reshape(q.shape[0], count, BLOCK, *q.shape[2:]), 1, 0)
    if reach is not None:  # A padded query must see some key, or its softmax is NaN.
        reach = jnp.pad(reach, [(0, 0), (0, count * BLOCK - length)], constant_values=count * BLOCK)
    # Their gradients are summed over the blocks, which 16 bits would not bear.
    wide_k, wide_v = k.astype(jnp.float32), v.astype(jnp.float32)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend(block: tuple[Array, Array]) -> Array:
        queries, first = block
        queries = constrain(queries, ("batch", None, "heads", None, None))
        own = None if reach is None else jax.lax.dynamic_slice_in_dim(reach, first, BLOCK, axis=1)
        visible = _visible(first, BLOCK, length, own)
        return _attend(queries, wide_k.astype(k.dtype), wide_v.astype(v.dtype), visible, lowering)

    mixed = jax.lax.map(attend, (blocks, BLOCK * jnp.arange(count)))
    return jnp.moveaxis(mixed, 0, 1).reshape(padded.shape)[:, :length]


def _visible(
    first: Array | int, queries: int, keys: int, reach: Reach
) -> Bool[Array, "#batch queries keys"]:
    """`first` is the index of the first query."""
    behind = ((first + jnp.arange(queries))[:, None] - jnp.arange(keys)[None])[None]
    return behind >= 0 if reach is None else (behind >= 0) & (behind <= reach[:, :, None])


def _attend(q: Queries, k: Keys, v: Keys, visible: Array, lowering: Lowering) -> Queries:
    """The softmax is in float32."""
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


@jax.named_scope("flash")
def cudnn_attention(q: Queries, k: Keys, v: Keys, reach: Reach = None) -> Queries:
    """A `reach` costs a mask of length x length numbers for each row, which all heads share."""

    def local(q: Array, k: Array, v: Array, reach: Reach = None) -> tuple[Array]:
        heads, length = jax.lax.collapse(q, 2, 4), q.shape[1]
        mask = None if reach is None else _visible(0, length, length, reach)[:, None]
        if isinstance(active_layout(), PaperLayout):
            return (paper_attention(heads, k, v, mask).reshape(q.shape),)
        mixed = jax.nn.dot_product_attention(
            heads, k, v, mask=mask, is_causal=True, implementation="cudnn"
        )
        return (mixed.reshape(q.shape),)

    keys = ("batch", None, "heads", None)
    arguments: list[tuple[Array, Axes]] = [(q, (*keys, None)), (k, keys), (v, keys)]
    if reach is not None:
        arguments.append((reach, ("batch", None)))
    return per_shard(local, arguments, [(q.shape, (*keys, None))])[0]


def cudnn_compiles(
    device: Any, length: int, group: int, dim: int, dtype: str, *, masked: bool = False
) -> bool:
    """Tried, not predicted: it depends on the card, the shape, and JAX's and cuDNN's versions."""
    if device.platform != "gpu" or dtype == "float32":
        return False
    if isinstance(device, PaperDevice):
        return device.takes_cudnn(dim)
    placed = jax.NamedSharding(jax.sharding.Mesh([device], "one"), jax.P())
    q = jax.ShapeDtypeStruct((1, length, 1, group, dim), dtype, sharding=placed)
    k = jax.ShapeDtypeStruct((1, length, 1, dim), dtype, sharding=placed)
    reach = jax.ShapeDtypeStruct((1, length), "int32", sharding=placed) if masked else None
    gradient = jax.grad(lambda *args: cudnn_attention(*args).astype(jnp.float32).sum(), (0, 1, 2))
    try:
        jax.jit(gradient).lower(q, k, k, reach).compile()
    except (RuntimeError, ValueError, NotImplementedError) as error:
        log.debug(f"cuDNN attention does not compile: {error}")
        return False
    return True
