"""`Site`: one projection of a model, such as "mlp.down", in all the layers that have it.

A site keeps one stacked array of each kind, whatever its layers' recipes.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.errors import UsageError
from fp8train.precision.matmul import Matmul
from fp8train.precision.recipe import Recipe, ScaleState

RecipeMap = dict[str, list[Recipe]]
"""For each site, each layer's recipe."""


@dataclass(frozen=True)
class Site:
    """A projection's name, the layers that have it, and how each of them multiplies."""

    name: str
    layers: tuple[int, ...]
    matmuls: tuple[Matmul, ...]

    @property
    def recipes(self) -> list[Recipe]:
        """The distinct recipes of its layers."""
        return list(dict.fromkeys(matmul.recipe for matmul in self.matmuls))

    def updated(self, state: ScaleState, observations: jax.Array) -> ScaleState:
        """Return the next step's scales. A layer whose recipe keeps no state has all ones."""
        observations = self.matmuls[0].for_update(observations)
        new = {name: jnp.ones_like(x) for name, x in state.items()}
        for recipe in (own for own in self.recipes if jax.eval_shape(own.init)):
            mine = np.array([matmul.recipe == recipe for matmul in self.matmuls])
            for name, x in recipe.update(state, observations).items():
                where = np.expand_dims(mine, tuple(range(1, x.ndim)))
                new[name] = x if mine.all() else jnp.where(where, x, new[name])
        return new


def recipe_map(recipe: Recipe, sites: list[str], depth: int) -> RecipeMap:
    """Apply the rules of `recipe` to a model of `depth` layers. A later rule wins."""
    found = {site: [recipe.for_layer(layer, depth) for layer in range(depth)] for site in sites}
    for selection, own in recipe.per_layer:
        for site, layer in selection.match(sites, depth):
            found[site][layer] = own
    for site, recipes in found.items():
        shapes = {str(jax.eval_shape(r.init)) for r in {recipe, *recipes}} - {"{}"}
        if len(shapes) > 1:
            raise UsageError(
                f"precision.per_layer gives {site} recipes whose states differ in size, and its "
                "layers share one array. Give them all the same history."
            )
    return found


def spans(values: Sequence[object]) -> list[range]:
    """Return the index range of each run of equal neighbours."""
    sizes = [len(list(run)) for _, run in itertools.groupby(values)]
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate([0, *sizes]))]
