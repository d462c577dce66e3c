"""A ReLU classifier of images."""

import functools
import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fp8train.config.schema import MLPConfig
from fp8train.models.skeleton import Blueprint
from fp8train.models.stack import Stack
from fp8train.models.template import Template
from fp8train.precision.backend import Backend
from fp8train.precision.linear import Linear
from fp8train.precision.matmul import MatmulAxes
from fp8train.precision.recipe import Recipe
from fp8train.precision.sites import recipe_map
from fp8train.scaled.ops import rescale_backward

_AXES = MatmulAxes(("batch", None), ("hidden", "mlp"), ("batch", "mlp"))
_LAST_AXES = MatmulAxes(("batch", "mlp"), ("mlp", None), ("batch", None))


class MLP(nnx.Module):
    """A stack of dense layers in `recipe`. The last one's weight stays wide."""

    def __init__(self, config: MLPConfig, recipe: Recipe, backend: Backend, key: jax.Array) -> None:
        rngs, normal = nnx.Rngs(key), nnx.initializers.normal(config.init_std)
        sizes = [config.features, *[config.width] * config.layers, config.classes]
        recipes = recipe_map(recipe, ["dense"], len(sizes) - 1)["dense"]
        self.dense: nnx.List[Linear] = nnx.List()
        for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            last = index == config.layers
            layer = Linear(
                inputs,
                outputs,
                recipe=recipe,
                use_bias=True,
                kernel_init=normal,
                bias_init=normal,
                wide_weight=last,
                axes=_LAST_AXES if last else _AXES,
                backend=backend,
                rngs=rngs,
                kernel_metadata={"role": "matrix"},
                bias_metadata={"role": "bias"},
            )
            layer.set_site(f"dense/{index}", recipes[index], [recipes[index]])
            self.dense.append(layer)

    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch classes"]:
        for index, layer in enumerate(self.dense):
            x = layer(jax.nn.relu(x) if index else x)
        # As the classifier grows sure, this gradient shrinks in a way that no static rule sees.
        return rescale_backward(x.astype(jnp.float32))


@dataclass(frozen=True)
class MLPBlueprint(Blueprint):
    """An MLP in a recipe. Its layers differ in shape, so none is stacked."""

    config: MLPConfig
    recipe: Recipe

    def templates(self, backend: Backend) -> tuple[Template, Stack]:
        return Template(functools.partial(MLP, self.config, self.recipe, backend)), Stack([])
