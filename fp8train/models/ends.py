"""What lies around a transformer's layers: the embedding, the final norm and the output head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fp8train.config.model import ModelConfig
from fp8train.models.embedding import Tokens, embed, look_up
from fp8train.models.layers import RMSNorm
from fp8train.models.loss import Head, HeadWeight
from fp8train.models.mixer import STREAM
from fp8train.models.packed import Places
from fp8train.models.stored import Stored
from fp8train.parallel.layout import constrain
from fp8train.precision.backend import Backend
from fp8train.precision.experts.exchange import Stream
from fp8train.precision.frozen import Frozen
from fp8train.precision.recipe import Recipe


class Ends(nnx.Module):
    """The embedding, the final norm and the output head. They stay wide under any recipe."""

    def __init__(self, config: ModelConfig, recipe: Recipe, backend: Backend, key: Array) -> None:
        assert config.vocab_size
        self.config, self.recipe, self.backend = config, recipe, backend
        embedding_key, head_key, _ = jax.random.split(key, 3)
        normal = nnx.initializers.normal(0.02)
        table = normal(embedding_key, (config.vocab_size, config.width))
        self.embedding = nnx.Param(table, role="table", axes=("vocab", "hidden"))
        self.final_norm = RMSNorm(config.width, config)
        kernel = normal(head_key, (config.width, config.vocab_size))
        head = nnx.Param(kernel, role="table", axes=("hidden", "vocab"), stored=Stored(inputs=1))
        self.head = nnx.data(None if config.tie_embeddings else head)

    @jax.named_scope("embedding")
    def embed(self, tokens: Tokens, places: Places, *, decoding: bool = False) -> Stream:
        """Return the first layer's input. A decoder's table is whole, and rounded already."""
        dtype = self.recipe.dtype
        x = self.embedding[...][tokens].astype(dtype) if decoding else self._rows(tokens)
        if self.config.scale_embedding:  # The factor is rounded too, as in `transformers`.
            x *= jnp.asarray(self.config.width**0.5, dtype)
        return places.blank(constrain(x, STREAM))

    def logits(self, x: Float[Array, "tokens width"]) -> Float[Array, "tokens vocab"]:
        """Return all logits of a few tokens, from what the last layer gives."""
        head, kernel, _ = self.output_head()
        return head.logits(self.final_norm(x).astype(self.recipe.dtype), kernel)

    def output_head(self) -> tuple[Head, HeadWeight, Array | None]:
        """Return the head, its kernel, and any rows that train though the kernel is frozen."""
        frozen = isinstance(self.embedding, Frozen)
        kernel = self.embedding[...].T if self.head is None else self.head[...]
        return Head(self.recipe, self.backend, self.config.z_loss, frozen), kernel, None

    def _rows(self, tokens: Tokens) -> Stream:
        table, dtype = self.embedding[...], self.recipe.dtype
        if isinstance(self.embedding, Frozen):
            return look_up(table, tokens).astype(dtype)
        return embed(table, tokens, dtype)
