"""A recipe for each layer and site, in one stack of layers.

A stacked `Linear` keeps one array of each kind, whatever its layers' recipes. The stack is cut into
runs of neighbours that agree, and each run is scanned by itself.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from fp8train.errors import UsageError
from fp8train.precision.linear import Linear
from fp8train.precision.recipe import Recipe
from fp8train.precision.scales import linears

M = TypeVar("M", bound=nnx.Module)

RecipeMap = dict[str, list[Recipe]]
"""For each site, such as "mlp.down", each layer's recipe."""


def recipe_map(recipe: Recipe, sites: list[str], depth: int) -> RecipeMap:
    """`recipe` wherever none of its rules applies. A later rule wins over an earlier one."""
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


def assign(stack: nnx.Module, recipe: Recipe, depth: int) -> None:
    """Give each layer its own recipe, in a stack that was built with `recipe`."""
    if recipe.per_layer or recipe.for_layer(depth - 1, depth) != recipe:
        layers = linears(stack)
        for site, recipes in recipe_map(recipe, list(layers), depth).items():
            layers[site].assign(recipes)


def spans(values: Sequence[object]) -> list[range]:
    """The runs of equal neighbours."""
    sizes = [len(list(run)) for _, run in itertools.groupby(values)]
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate([0, *sizes]))]


def runs(stack: M, kinds: Sequence[object]) -> Iterator[tuple[range, M]]:
    """Each run of layers of one kind, as a stack in which every `Linear` has one recipe."""
    layers, depth = linears(stack), len(kinds)
    recipes = (layer.by_layer(depth) for layer in layers.values())
    cuts = spans(list(zip(kinds, *recipes, strict=True)))
    if len(cuts) == 1:
        yield cuts[0], stack
        return
    bare = nnx.clone(stack)
    for layer in linears(bare).values():
        layer.ready = nnx.data(None)
    graph, state = nnx.split(bare)
    leaves, tree = jax.tree.flatten(state)
    # The gradient of a split is one concatenation. That of each slice would be a whole array.
    parts = [jax.lax.split(leaf, list(map(len, cuts))) for leaf in leaves]
    for index, cut in enumerate(cuts):
        run = nnx.merge(graph, jax.tree.unflatten(tree, [p[index] for p in parts]), copy=True)
        for site, layer in linears(run).items():
            layer.recipe, layer.recipes = layers[site].by_layer(depth)[cut.start], ()
            layer.ready = nnx.data(_ready(layers[site], cut))
        yield cut, run


def prepare_weights(layer: Linear) -> Any:
    """What to set as `ready`: for a stack of several recipes, a list with an entry for each run."""
    if not layer.recipes:
        return layer.prepare_weight()
    found = []
    for span in spans(layer.recipes):
        graph, state = nnx.split(layer)
        run = nnx.merge(graph, _cut(state, span), copy=True)
        run.recipe = layer.recipes[span.start]
        found.append(run.prepare_weight())
    return found


def _ready(layer: Linear, cut: range) -> Any:
    if layer.ready is None or not layer.recipes:
        return _cut(layer.ready, cut)
    own = spans(layer.recipes)
    index = int(np.searchsorted([span.stop for span in own], cut.start, side="right"))
    return _cut(
        layer.ready[index], range(cut.start - own[index].start, cut.stop - own[index].start)
    )


def _cut(tree: object, span: range) -> nnx.State:
    return jax.tree.map(lambda x: x[span.start : span.stop], tree)
