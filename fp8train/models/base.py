"""Freezes a model, and fills its arrays a tensor at a time, so that it is never whole and wide."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from fp8train.config.model import ModelConfig
from fp8train.kernels.lowering import Lowering
from fp8train.models.block import Block
from fp8train.models.ends import Ends
from fp8train.models.mixer import LayerBuilder
from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import STACK, Arrays, Read, sharded
from fp8train.models.template import Template
from fp8train.models.transformer import TransformerBlueprint, Tuning
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from fp8train.precision.frozen import Frozen, FrozenWeight, Storage, serves_one_byte
from fp8train.precision.recipe import Recipe
from fp8train.precision.recipes.current import CurrentScaling
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.scales import linears
from fp8train.precision.sites import RecipeMap


@dataclass(frozen=True)
class Freezing(Tuning):
    """Freezes every weight. `held` is the projections' form; by default it follows the recipe."""

    held: Literal["fp8", "bf16"] | None = None

    def ends(self, config: ModelConfig, recipe: Recipe, backend: Backend, key: jax.Array) -> Ends:
        ends = Ends(config, recipe, backend, key)
        self.freeze(ends, recipe)
        return ends

    def convert(self, block: Block, layer: LayerBuilder, recipes: RecipeMap) -> None:
        for site, linear in linears(block).items():
            declared = linear.kernel.get_metadata()
            form = self._rounded_by(layer.recipe, recipes[site]) or self._wide(layer.recipe)
            storage = Storage(form, len(linear.in_shape), declared["stored"].by_expert)
            linear.kernel = Frozen(storage.hold(linear.kernel[...], Lowering.NATIVE), **declared)
        self.freeze(block, layer.recipe)

    def freeze(self, model: nnx.Module, recipe: Recipe) -> None:
        """Make each `nnx.Param` `Frozen`. Tables take the wide type, and the rest float32."""
        for _, module in list(nnx.iter_modules(model)):
            for name, x in list(vars(module).items()):
                if isinstance(x, nnx.Param):
                    declared = x.get_metadata()
                    dtype = self._wide(recipe) if declared.get("role") == "table" else "float32"
                    setattr(module, name, Frozen(x[...].astype(dtype), **declared))

    def _wide(self, recipe: Recipe) -> str:
        return "bfloat16" if self.held == "bf16" else recipe.dtype

    def _rounded_by(self, main: Recipe, by_layer: Sequence[Recipe]) -> Recipe | None:
        """Return the recipe in whose FP8 form a site is held. Its layers share one array."""
        agreed = by_layer[0] if len(set(by_layer)) == 1 and serves_one_byte(by_layer[0]) else None
        if self.held != "fp8":
            return None if self.held else agreed
        return agreed or (replace(main, per_layer=()) if main.fp8 else CurrentScaling())


@functools.cache
def frozen_skeleton(
    config: ModelConfig, dtype: Any, packed: bool, lowering: Lowering, in_fp8: bool
) -> Skeleton:
    """Describe a model that is only read. It runs in `dtype`, in plain JAX, however it is held."""
    tuning = Freezing("fp8" if in_fp8 else None)
    blueprint = TransformerBlueprint(config, Wide(dtype=dtype), tuning, packed)
    return Skeleton(blueprint, Backend(lowering))


def base_shapes(skeleton: Skeleton, layout: Layout) -> dict[str, Any]:
    """Return the shape, type and sharding of each frozen array. Scales are replicated."""

    def placed(name: str, held: Any) -> Any:
        values = held.values if isinstance(held, FrozenWeight) else held
        axes = skeleton.frozen[name].axes
        return jax.tree.map(lambda x: sharded(layout, x, axes if x is values else ()), held)

    return {name: placed(name, x) for name, x in skeleton.frozen_shapes.items()}


def hold(skeleton: Skeleton, name: str, wide: jax.Array) -> Any:
    """Convert one layer of the frozen weight `name` to the form in which it is held."""
    like = skeleton.frozen_shapes[name]
    if isinstance(like, FrozenWeight):
        return like.storage.hold(wide, skeleton.backend.lowering)
    return wide.astype(like.dtype)


def load_base(read: Read, skeleton: Skeleton, layout: Layout) -> Arrays:
    """Read each frozen weight into its shards. The tables, which are the largest, come first."""
    found: Arrays = {}
    for name, parameter in sorted(skeleton.frozen.items(), key=lambda x: x[0].startswith(STACK)):
        fill, shapes = filling(skeleton, layout, name)
        held = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)
        for layer in parameter.parts[0].indices:
            parts = {part.name: part.place(read, layer, layout) for part in parameter.parts}
            # Unless the host waits, it reads ahead, and holds every tensor that is in flight.
            held = jax.block_until_ready(fill(held, parts, layer))
        found[name] = held
    return found


def filling(skeleton: Skeleton, layout: Layout, name: str) -> tuple[Any, Any]:
    """Return the program that puts one layer's parts into a frozen weight, and its shapes."""
    whole, shapes = skeleton.frozen[name], base_shapes(skeleton, layout)[name]

    def fill(held: Any, parts: Arrays, layer: jax.Array | None) -> Any:
        if layer is None:
            return hold(skeleton, name, whole.join(parts))
        new = hold(skeleton, name, whole.of_one_layer.join(parts))
        return jax.tree.map(lambda stack, x: stack.at[layer].set(x), held, new)

    shardings = jax.tree.map(lambda x: x.sharding, shapes)
    return layout.jit(fill, out_shardings=shardings, donate_argnums=0, keep_unused=True), shapes


def base_reader(skeleton: Skeleton, layout: Layout) -> Callable[[Arrays], Read]:
    """Return a function that makes a `Read` of frozen arrays, with any rounding left in them."""

    @functools.partial(layout.jit, static_argnums=0)
    def wide(part: str, held: Any, layer: jax.Array | None) -> jax.Array:
        parameter = skeleton.frozen[skeleton.whole_of[part]]
        if layer is not None:
            held, parameter = jax.tree.map(lambda x: x[layer], held), parameter.of_one_layer
        return parameter.split(held.restored() if isinstance(held, FrozenWeight) else held)[part]

    return lambda base: lambda name, layer: wide(name, base[skeleton.whole_of[name]], layer)


def seeded(config: ModelConfig, seed: int, layout: Layout) -> Read:
    """Return a `Read` of the weights with which a run of this seed starts."""
    blueprint = TransformerBlueprint(config, Wide())
    skeleton = Skeleton(blueprint, Backend(Lowering.CPU))
    whole_of = skeleton.whole_of

    @functools.cache
    def maker(name: str, template: Template) -> jax.stages.Wrapped:
        def make(layer: jax.Array | None) -> jax.Array:
            key, parameter = jax.random.key(seed), skeleton.parameters[whole_of[name]]
            if layer is not None:
                key, parameter = blueprint.layer_keys(key)[layer], parameter.of_one_layer
            return parameter.split(template.init(key)[whole_of[name]])[name]  # XLA drops the rest.

        part = skeleton.parts[name]
        return layout.jit(make, out_shardings=layout.sharding(part.axes, part.shape))

    def read(name: str, index: int | None) -> jax.Array:
        if index is None:
            return maker(name, skeleton.outer)(None)
        layer = skeleton.stack.layers_of[whole_of[name]][index]
        return maker(name, skeleton.stack.templates[layer])(layer)

    return read
