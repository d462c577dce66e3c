"""What lies around a transformer's layers: the embedding, the final norm and the output head."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.config.model import ModelConfig
from fp8train.models.layer_embedding import ByLayer, LayerEmbedding
from fp8train.models.layers import RMSNorm
from fp8train.models.loss import Head, HeadWeight
from fp8train.models.mixer import STREAM
from fp8train.models.packed import Places
from fp8train.models.stored import Stored
from fp8train.parallel.layout import constrain
from fp8train.parallel.manual import mesh_axes_of, per_shard, shard_shape, spec_of
from fp8train.precision.backend import Backend
from fp8train.precision.experts.exchange import Stream
from fp8train.precision.frozen import Frozen
from fp8train.precision.recipe import Recipe

Table = Float[Array, "vocab width"]
Tokens = Int[Array, "batch seq"]
_ROWS, _STORED = ("batch", "length", None), ("vocab", "hidden")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _embed(dtype: Any, table: Table, tokens: Tokens) -> Array:
    """Look up the tokens' rows. They cross the mesh in `dtype`; the table's gradient is float32."""
    return look_up(constrain(table.astype(dtype), _STORED), tokens)


def look_up(table: Table, tokens: Tokens) -> Array:
    """Look up the tokens' rows, in the table's own type.

    A device's tokens are fewer than the table's rows, as a rule. So where it can, each device looks
    up its own columns for the tokens of all, and the rows cross the mesh in place of the table.
    """
    vocab, hidden = (jax.tree.leaves(axes) for axes in spec_of(table.shape, _STORED))
    batch = mesh_axes_of(tokens.shape, _ROWS[:2])
    few = math.prod(shard_shape(tokens.shape, _ROWS[:2])) < len(table)
    if vocab or not (few and hidden and set(hidden) <= set(batch)):
        return constrain(constrain(table, ("vocab", None))[tokens], _ROWS)

    def local(columns: Array, own: Array) -> tuple[Array]:
        rows = columns[jax.lax.all_gather(own, tuple(hidden))]
        found = jax.lax.all_to_all(rows, tuple(hidden), 0, 0)
        return (jax.lax.collapse(jnp.moveaxis(found, 0, 2), 2),)

    arguments = [(table, _STORED), (tokens, _ROWS[:2])]
    return per_shard(local, arguments, [((*tokens.shape, table.shape[1]), _ROWS)])[0]


def _backward(_: Any, kept: tuple[Table, Tokens], g: Array) -> tuple[Table, None]:
    table, tokens = kept
    pullback = jax.vjp(lambda table: look_up(table, tokens), table)[1]
    return pullback(constrain(g, _ROWS).astype(jnp.float32))[0], None


_embed.defvjp(lambda dtype, *arrays: (_embed(dtype, *arrays), arrays), _backward)


class Ends(nnx.Module):
    """The embedding, the final norm and the output head. They stay wide under any recipe."""

    def __init__(self, config: ModelConfig, recipe: Recipe, backend: Backend, key: Array) -> None:
        assert config.vocab_size
        self.config, self.recipe, self.backend = config, recipe, backend
        embedding_key, head_key, _ = jax.random.split(key, 3)
        normal = nnx.initializers.normal(0.02)
        table = normal(embedding_key, (config.vocab_size, config.width))
        self.embedding = nnx.Param(table, role="table", axes=_STORED)
        self.final_norm = RMSNorm(config.width, config)
        kernel = normal(head_key, (config.width, config.vocab_size))
        head = nnx.Param(kernel, role="table", axes=("hidden", "vocab"), stored=Stored(inputs=1))
        self.head = nnx.data(None if config.tie_embeddings else head)
        own = config.layer_embedding_width and LayerEmbedding(
            config, jax.random.fold_in(head_key, 1)
        )
        self.layer_embedding = nnx.data(own)

    @jax.named_scope("embedding")
    def embed(self, tokens: Tokens, places: Places, *, decoding: bool = False) -> Stream:
        """Return the first layer's input. A decoder's table is whole, and rounded already."""
        dtype = self.recipe.dtype
        x = self.embedding[...][tokens].astype(dtype) if decoding else self._rows(tokens)
        if self.config.scale_embedding:  # The factor is rounded too, as in `transformers`.
            x *= jnp.asarray(self.config.width**0.5, dtype)
        return places.blank(constrain(x, STREAM))

    @jax.named_scope("embedding")
    def embed_by_layer(
        self, tokens: Tokens, x: Stream, *, decoding: bool = False
    ) -> ByLayer | None:
        """Return the layers' own embeddings, if they have any. `x` is what `embed` gave."""

        def rows(table: nnx.Variable) -> Array:
            return table[...][tokens].astype(x.dtype) if decoding else self._look_up(table, tokens)

        lowering = self.backend.for_small_dots().lowering
        return self.layer_embedding(x, rows, lowering) if self.layer_embedding else None

    def logits(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens vocab"]:
        """Return all logits of a few tokens, from what the last layer gives."""
        head, kernel, _ = self.output_head()
        return head.logits(self.final_norm(x).astype(self.recipe.dtype), kernel)

    def output_head(self) -> tuple[Head, HeadWeight, Array | None]:
        """Return the head, its kernel, and any rows that train though the kernel is frozen."""
        frozen = isinstance(self.embedding, Frozen)
        kernel = self.embedding[...].T if self.head is None else self.head[...]
        head = Head(
            self.recipe, self.backend, self.config.z_loss, frozen, cap=self.config.logit_cap
        )
        return head, kernel, None

    def _rows(self, tokens: Tokens) -> Stream:
        return self._look_up(self.embedding, tokens)

    def _look_up(self, table: nnx.Variable, tokens: Tokens) -> Array:
        if isinstance(table, Frozen):
            return look_up(table[...], tokens).astype(self.recipe.dtype)
        return _embed(self.recipe.dtype, table[...].astype(jnp.float32), tokens)
