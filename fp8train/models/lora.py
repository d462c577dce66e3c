"""LoRA: freezes a model's weights, and puts low-rank adapters beside its projections."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from fp8train.config.lora import LoraConfig
from fp8train.errors import UsageError
from fp8train.kernels.choice import Kernels
from fp8train.kernels.lowering import Lowering
from fp8train.models.stored import STACK, Read
from fp8train.models.token_rows import with_rows
from fp8train.parallel.layout import constrain
from fp8train.precision.experts.rounds import ADAPTERS
from fp8train.precision.frozen import Frozen, Rounding, serves_one_byte
from fp8train.precision.linear import PROJECTED, Linear
from fp8train.precision.matmul import Matmul, MatmulAxes
from fp8train.precision.recipe import Recipe
from fp8train.precision.recipes.current import CurrentScaling
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.scales import linears
from fp8train.precision.stacks import recipe_map

DOWN, UP = ".lora_a", ".lora_b"  # after a projection's stored name


class Adapters(nnx.Module):
    """One `Linear`'s adapters: a pair of matrices for each of its `parts`, which are `x @ A @ B`.

    The pairs of a fused projection run as two dots, so its input and its result are read once.
    """

    def __init__(
        self, layer: Linear, parts: Sequence[str], lora: LoraConfig, rngs: nnx.Rngs
    ) -> None:
        assert lora.rank and layer.axes.weight
        self.gain = lora.gain
        self.input_axes, self.output_axes = layer.axes.input or (), layer.axes.output or ()
        stored, lead = layer.kernel.get_metadata()["stored"], len(layer.in_shape)
        first, axes = int(stored.by_expert), layer.axes.weight  # Each expert has its own.
        down_axes, up_axes = (
            (*axes[: first + lead], None),
            (*axes[:first], None, *axes[first + lead :]),
        )
        experts, outputs = layer.kernel.shape[:first], layer.kernel.shape[first + lead :]
        self.rank_axis = first  # of B
        wide, plain = Wide(dtype=layer.recipe.dtype), replace(layer.backend, kernels=Kernels.XLA)
        if plain.lowering is Lowering.CPU_NARROW:  # These dots are too small for it.
            plain = replace(plain, lowering=Lowering.CPU)
        self.down = Matmul(wide, plain, lead, MatmulAxes(weight=down_axes))
        self.up = Matmul(wide, plain, 1, MatmulAxes(weight=up_axes))

        # Several parts lie along an axis of the output. A single one may join two of the input's.
        sizes = dict(stored.parts)
        down_axis, up_axis = (None, stored.axis) if len(sizes) > 1 else (stored.axis, None)
        bound = math.prod(layer.in_shape) ** -0.5  # as in PEFT
        self.margins: tuple[tuple[str, Any], ...] = ()  # the zeros around each part's B
        for part in parts:
            shape = [*experts, lora.rank, *outputs]
            margins = [(0, 0)] * len(shape)
            if up_axis is not None:
                before = sum(list(sizes.values())[: list(sizes).index(part)])
                margins[up_axis] = before, shape[up_axis] - before - sizes[part]
                shape[up_axis] = sizes[part]
            self.margins += ((part, tuple(margins)),)
            of_inputs = (*experts, *layer.in_shape, lora.rank)
            a = jax.random.uniform(rngs.params(), of_inputs, "f4", -bound, bound)
            own = stored._replace(depth=2)
            of_a = own._replace(parts=((part + DOWN, sizes[part]),), axis=down_axis)
            of_b = own._replace(parts=((part + UP, sizes[part]),), axis=up_axis, inputs=1)
            setattr(self, f"{part}_a", nnx.Param(a, axes=down_axes, stored=of_a))
            setattr(self, f"{part}_b", nnx.Param(jnp.zeros(shape), axes=up_axes, stored=of_b))

    def matrices(self) -> tuple[jax.Array, jax.Array]:
        """A and B of all parts together. B has the gain in it."""
        a = [getattr(self, f"{part}_a")[...] for part, _ in self.margins]
        b = [jnp.pad(getattr(self, f"{part}_b")[...], margins) for part, margins in self.margins]
        return jnp.concatenate(a, axis=-1), self.gain * jnp.concatenate(b, self.rank_axis)

    @jax.named_scope(ADAPTERS)
    def __call__(self, x: jax.Array) -> jax.Array:
        """What the adapters add to the projection of `x`."""
        a, b = self.matrices()
        low = self.down(constrain(x, self.input_axes), a)
        # Each dot runs where its wide operand lies. Only `low` crosses the mesh between them.
        for axes in (self.input_axes, self.output_axes):
            low = constrain(low, (*axes[:2], None))
        added = self.up(checkpoint_name(low, PROJECTED), b)
        return constrain(added, self.output_axes)


def adapt(block: nnx.Module, lora: LoraConfig, recipe: Recipe, depth: int, rngs: nnx.Rngs) -> None:
    """Freeze one layer of a stack of `depth`, and add its adapters."""
    layers = linears(block)
    by_layer = recipe_map(recipe, list(layers), depth)
    freeze(block, lora, recipe)
    for site, layer in layers.items():
        stored = layer.kernel.get_metadata()["stored"]
        if rounded_by := _rounded_by(lora, recipe, by_layer[site]):
            shape, lead = layer.kernel.shape, len(layer.in_shape)
            layer.rounding = Rounding(rounded_by, shape, lead, by_expert=stored.by_expert)
            layer.kernel = _frozen(layer.kernel, layer.rounding.dtype)
        owner = site.rpartition(".")[0]
        if parts := [part for part, _ in stored.parts if lora.adapts(f"{owner}.{part}")]:
            layer.adapters = Adapters(layer, parts, lora, rngs)


def freeze(model: nnx.Module, lora: LoraConfig, recipe: Recipe) -> None:
    """Make each parameter `Frozen`. Matrices but a router's take the base's wide type."""
    wide = "bfloat16" if lora.base == "bf16" else recipe.dtype
    for _, module in list(nnx.iter_modules(model)):
        for name, x in list(vars(module).items()):
            if isinstance(x, nnx.Param):
                matrix = x.ndim > 1 and name not in ("bias", "router")
                setattr(module, name, _frozen(x, wide if matrix else "f4"))


def check_recipe(lora: LoraConfig, recipe: Recipe) -> None:
    """Refuse an FP8 recipe that cannot use a one-byte base."""
    if lora.rank and recipe.fp8 and not serves_one_byte(recipe):
        raise UsageError(
            f"the recipe {recipe.name} cannot use a one-byte base: one FP8 copy of a weight does "
            "not serve both of its passes. With lora.rank, use precision=fp8, fp8_current, "
            "fp8_block or bf16."
        )


def merged(read: Read, lora: LoraConfig) -> Read:
    """A `Read` of the base with its adapters added in, in float32. `read` serves both."""

    def one(name: str, layer: int | None) -> jax.Array:
        wide = jnp.asarray(with_rows(read, lora.tokens, jnp.float32)(name, layer), jnp.float32)
        if not lora.adapts(name.removeprefix(STACK)):
            return wide
        a, b = (read(name + end, layer) for end in (DOWN, UP))
        product = functools.partial(jnp.tensordot, axes=1, precision="highest")
        return wide + (jax.vmap(product) if ".experts." in name else product)(a, lora.gain * b)

    return one


def stacks_of(layers: nnx.Module) -> Mapping[str, jax.Array]:
    """The frozen kernels of a stack of layers, by site."""
    return {site: x.kernel[...] for site, x in linears(layers).items() if x.frozen}


def _rounded_by(lora: LoraConfig, main: Recipe, by_layer: Sequence[Recipe]) -> Recipe | None:
    """The recipe in whose FP8 form a site is held. Its layers share one array, and so one form."""
    agreed = by_layer[0] if len(set(by_layer)) == 1 and serves_one_byte(by_layer[0]) else None
    if lora.base != "fp8":
        return None if lora.base else agreed
    return agreed or (replace(main, per_layer=()) if main.fp8 else CurrentScaling())


def _frozen(variable: nnx.Variable, dtype: str) -> Frozen:
    declared = {k: v for k, v in variable.get_metadata().items() if k in ("axes", "stored")}
    return Frozen(variable[...].astype(dtype), **declared)
