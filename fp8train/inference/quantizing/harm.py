"""Estimates how much each site's rounding raises the loss, for all sites in one backward pass.

Rounding adds an error to a site's result. To second order, the loss then rises by half the square
of that error's product with the loss's gradient, summed over the tokens: the empirical Fisher
information stands in for the curvature.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fp8train.inference.quantizing.candidate import Candidate
from fp8train.inference.quantizing.rows import RowSample
from fp8train.inference.quantizing.sites import ExportSite
from fp8train.models.base import Freezing
from fp8train.models.block import Block
from fp8train.models.mixer import LayerBuilder
from fp8train.models.stored import STACK, Arrays
from fp8train.precision.recipe import Recipe
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.scales import linears, replace_linear
from fp8train.precision.sites import RecipeMap


@jax.custom_vjp
def _gauged(y: jax.Array, error: jax.Array, gauge: jax.Array) -> jax.Array:
    """Return `y`, which is batch x seq x any. The "gradient" of `gauge` is the harm of `error`."""
    return y


def _backward(error: jax.Array, g: jax.Array) -> tuple[jax.Array, None, jax.Array]:
    by_token = (g.astype(jnp.float32) * error).sum(tuple(range(2, g.ndim)))
    return g, None, jnp.square(by_token).sum() / 2


_gauged.defvjp(lambda y, error, gauge: (y, error), _backward)


class _Gauge(nnx.Module):
    """Wraps a `Linear` or a layer's experts. It gives their wide result, and gauges `recipe`'s."""

    fusible = False

    def __init__(self, module: nnx.Module, recipe: Recipe) -> None:
        self.wrapped: Any = module
        self.recipe, self.gauge = recipe, nnx.Param(jnp.zeros(()), role="gain")

    def __call__(self, *arrays: Any, **named: Any) -> jax.Array:
        rounded = self._rounded()(*jax.lax.stop_gradient(arrays), **named)
        return self._compared(self.wrapped(*arrays, **named), rounded)

    def project(self, x: jax.Array, *rest: Any) -> tuple[jax.Array, jax.Array]:
        rounded, _ = self._rounded().project(jax.lax.stop_gradient(x), *rest)
        y, x = self.wrapped.project(x, *rest)
        return self._compared(y, rounded), x

    def _rounded(self) -> Any:
        for linear in linears(copy := nnx.clone(self.wrapped)).values():
            linear.recipe = self.recipe
        return copy

    def _compared(self, y: jax.Array, rounded: jax.Array) -> jax.Array:
        error = rounded.astype(jnp.float32) - y.astype(jnp.float32)
        return _gauged(y, jax.lax.stop_gradient(error), self.gauge[...])


@dataclass(frozen=True, kw_only=True)
class _Gauging(Freezing):
    """Freezes a model, and puts a gauge around each of the named sites."""

    sites: frozenset[str]
    recipe: Recipe

    def convert(self, block: Block, layer: LayerBuilder, recipes: RecipeMap) -> None:
        super().convert(block, layer, recipes)
        for path, module in list(nnx.iter_modules(block)):
            if (name := ".".join(map(str, path))) in self.sites:
                replace_linear(block, name, _Gauge(module, self.recipe))


def estimate_harm(candidate: Candidate, sample: RowSample) -> dict[ExportSite, float]:
    """Return what quantizing each site alone adds to these rows' summed loss, roughly."""
    quantizer, config = candidate.quantizer, candidate.blueprint.config
    names = frozenset(site.name for site in quantizer.eligible)
    tuning = _Gauging(sites=names, recipe=quantizer.form.recipe)
    config = replace(config, remat="full")
    skeleton = candidate.skeleton_of(
        replace(candidate.blueprint, config=config, recipe=Wide(), tuning=tuning)
    )

    @candidate.layout.jit
    def harms(weights: Arrays, rows: jax.Array) -> Arrays:
        def loss(gauges: Arrays) -> jax.Array:
            prediction = skeleton.assemble(weights | gauges, {}, probing=True)(rows)
            return prediction.mean(prediction.targets.size)[0]

        return jax.grad(loss)({n: jnp.zeros(x.shape) for n, x in skeleton.weight_shapes.items()})

    found = [jax.device_get(harms(candidate.weights(), x)) for x in candidate.batches(sample)]
    total = {name: np.sum([own[name] for own in found], axis=0) for name in found[0]}
    return {x: float(total[f"{STACK}{x.name}.gauge"][x.index]) for x in quantizer.eligible}
