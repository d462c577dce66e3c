"""A model's first weights as a seed gives them, made a tensor at a time."""

import functools

import jax
from flax import nnx

from fp8train.config.model import ModelConfig
from fp8train.kernels.lowering import Lowering
from fp8train.models.skeleton import Skeleton, named
from fp8train.models.stored import STACK, Read
from fp8train.models.transformer import Block, Ends, layer_keys, stored_parts
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from fp8train.precision.recipes.wide import Wide


def seeded(config: ModelConfig, seed: int, layout: Layout) -> Read:
    """A `Read` of the weights with which a run of this seed starts."""

    def make(name: str, layer: jax.Array | None) -> jax.Array:
        def create(backend: Backend) -> nnx.Module:
            key = jax.random.key(seed)
            if layer is None:
                return Ends(config, Wide(), backend, key)
            return Block(config, Wide(), backend, nnx.Rngs(layer_keys(key, config.layers)[layer]))

        backend = Backend(Lowering.CPU)
        stored = Skeleton(create, backend).split(named(create(backend), nnx.Param))
        return stored[name.removeprefix(STACK)]  # XLA drops the others.

    @functools.cache
    def maker(name: str) -> jax.stages.Wrapped:
        part = stored_parts(config)[name]
        sharding = layout.sharding(part.axes, part.shape)
        return layout.jit(functools.partial(make, name), out_shardings=sharding)

    return lambda name, layer: maker(name)(layer)
