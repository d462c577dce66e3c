"""Gemma 4's embeddings for each layer: how they are made, and the branch that takes one in."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fp8train.config.model import ModelConfig
from fp8train.kernels.lowering import Lowering
from fp8train.models.layers import RMSNorm, geglu
from fp8train.models.mixer import LayerBuilder
from fp8train.models.packed import Places
from fp8train.models.stored import Stored
from fp8train.parallel.layout import constrain
from fp8train.precision.experts.exchange import Stream

ByLayer = Float[Array, "layers batch seq features"]


class LayerEmbedding(nnx.Module):
    """A second table, and a projection of the first one's rows. Both stay wide, like the head."""

    def __init__(self, config: ModelConfig, key: Array) -> None:
        assert config.layer_embedding_width and config.vocab_size
        self.layers, self.features = config.layers, config.layer_embedding_width
        keys, normal = jax.random.split(key), nnx.initializers.normal(0.02)
        table = normal(keys[0], (config.vocab_size, self.layers * self.features))
        self.table = nnx.Param(table, role="table", axes=("vocab", "hidden"))
        kernel = normal(keys[1], (config.width, table.shape[1]))
        stored = Stored(inputs=1)
        self.projection = nnx.Param(kernel, role="table", axes=("hidden", None), stored=stored)
        self.norm = RMSNorm(self.features, config)

    def __call__(self, x: Stream, look_up: Callable[[Any], Array], lowering: Lowering) -> ByLayer:
        """Return each layer's input, given the first layer's and a way to look up the tokens."""
        shape, rows = (*x.shape[:2], self.layers, self.features), ("batch", "length", None)
        sides = (constrain(x, rows), constrain(self.projection[...].astype(x.dtype), (None, None)))
        precision = "highest" if x.dtype == jnp.float32 else None
        projected = jnp.matmul(*map(lowering.operand, sides), precision=precision)
        projected = (constrain(projected, rows) * x.shape[-1] ** -0.5).astype(x.dtype)
        own = look_up(self.table) * jnp.asarray(self.features**0.5, x.dtype)
        both = (self.norm(projected.reshape(shape)) + own.reshape(shape)) * 0.5**0.5
        return constrain(jnp.moveaxis(both, 2, 0), rows)


class LayerInput(nnx.Module):
    """A layer's third branch: the stream gates the layer's own embedding."""

    def __init__(self, layer: LayerBuilder) -> None:
        features = layer.config.layer_embedding_width
        assert features
        self.gate = layer.from_stream(features, (None,))
        self.out = layer.to_stream(features, (None,))
        self.norm = RMSNorm(layer.config.width, layer.config)

    def __call__(self, x: Stream, embedded: Any, places: Places) -> Stream:
        gated = geglu(jnp.stack([self.gate(x, mask=places.real), embedded], axis=2))
        return self.norm(self.out(gated, mask=places.real))
