"""A model's first weights as a seed gives them, made a tensor at a time."""

import functools

import jax

from fp8train.config.model import ModelConfig
from fp8train.kernels.lowering import Lowering
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import Read
from fp8train.models.template import Template
from fp8train.models.transformer import TransformerBlueprint
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from fp8train.precision.recipes.wide import Wide


def seeded(config: ModelConfig, seed: int, layout: Layout) -> Read:
    """Return a `Read` of the weights with which a run of this seed starts."""
    blueprint = TransformerBlueprint(config, Wide())
    skeleton = Skeleton(blueprint, Backend(Lowering.CPU))
    owners = {part.name: name for name, x in skeleton.parameters.items() for part in x.parts}

    @functools.cache
    def maker(name: str, template: Template) -> jax.stages.Wrapped:
        def make(layer: jax.Array | None) -> jax.Array:
            key, parameter = jax.random.key(seed), skeleton.parameters[owners[name]]
            if layer is not None:
                key, parameter = blueprint.layer_keys(key)[layer], parameter.of_one_layer
            return parameter.split(template.init(key)[owners[name]])[name]  # XLA drops the others.

        part = skeleton.parts[name]
        return layout.jit(make, out_shardings=layout.sharding(part.axes, part.shape))

    def read(name: str, index: int | None) -> jax.Array:
        if index is None:
            return maker(name, skeleton.outer)(None)
        layer = skeleton.stack.layers_of[owners[name]][index]
        return maker(name, skeleton.stack.templates[layer])(layer)

    return read
