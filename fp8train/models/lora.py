"""LoRA: freezes a model's weights, and puts low-rank adapters beside its projections."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from fp8train.config.lora import LoraConfig
from fp8train.config.model import ModelConfig
from fp8train.kernels.choice import Kernels
from fp8train.models.base import Freezing
from fp8train.models.block import Block
from fp8train.models.ends import Ends
from fp8train.models.mixer import LayerBuilder
from fp8train.models.stored import Read
from fp8train.models.token_rows import EndsWithRows, with_rows
from fp8train.models.transformer import Tuning, stored_parts
from fp8train.parallel.layout import Axes, constrain
from fp8train.precision.backend import Backend
from fp8train.precision.experts.exchange import Projection
from fp8train.precision.fused import produced
from fp8train.precision.linear import PROJECTED, Linear, blank
from fp8train.precision.matmul import ADAPTERS, Matmul, MatmulAxes
from fp8train.precision.prologue import Prologue
from fp8train.precision.recipe import Recipe
from fp8train.precision.recipes.wide import Wide
from fp8train.precision.scales import linears, replace_linear
from fp8train.precision.sites import RecipeMap

DOWN, UP = ".lora_a", ".lora_b"  # after a projection's stored name


@dataclass(frozen=True)
class Lora(Freezing):
    """Freezes a model, and wraps the projections that `settings` names in adapters."""

    settings: LoraConfig = field(default_factory=LoraConfig)

    def __str__(self) -> str:
        own, tokens = self.settings, len(self.settings.tokens or ())
        sites = "every projection" if own.adapts_all else ", ".join(own.adapted)
        rows = f", and the rows of {tokens:,} token{'s' * (tokens > 1)}" * bool(tokens)
        return f"rank {own.rank} on {sites}{rows}"

    def ends(self, config: ModelConfig, recipe: Recipe, backend: Backend, key: jax.Array) -> Ends:
        if not self.settings.tokens:
            return super().ends(config, recipe, backend, key)
        freeze = functools.partial(self.freeze, recipe=recipe)
        return EndsWithRows(self.settings.tokens, freeze, config, recipe, backend, key)

    def convert(self, block: Block, layer: LayerBuilder, recipes: RecipeMap) -> None:
        super().convert(block, layer, recipes)
        for site, linear in linears(block).items():
            owner, _, own = site.rpartition(".")
            sizes = dict(linear.kernel.get_metadata()["stored"].parts or [(own, 1)])
            if parts := [part for part in sizes if self.settings.adapts(f"{owner}.{part}")]:
                adapters = Adapters(linear, sizes, parts, self.settings, layer.rngs)
                replace_linear(block, site, Adapted(linear, adapters))

    def whole_tables(self, read: Read, dtype: str) -> Read:
        return with_rows(read, self.settings.tokens, dtype)

    def merged(self, model: ModelConfig, read: Read) -> Read:
        """Return a `Read` of the base plus its adapters, in float32. `read` serves both."""
        parts, base = stored_parts(model, self), self.whole_tables(read, "float32")
        product = functools.partial(jnp.tensordot, axes=1, precision="highest")

        def one(name: str, layer: int | None) -> jax.Array:
            wide = jnp.asarray(base(name, layer), jnp.float32)
            if name + DOWN not in parts:
                return wide
            a, b = (read(name + end, layer) for end in (DOWN, UP))
            each = jax.vmap(product) if parts[name].by_expert else product
            return wide + each(a, self.settings.gain * b)

        return one


def tuning_of(settings: LoraConfig | None) -> Tuning:
    """Return the tuning that a config's `lora` section asks for."""
    return Lora(settings.base, settings) if settings and settings.rank else Tuning()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """The function `x @ a @ b`, with its two dots, and the axes of `x` and the result."""

    a: jax.Array
    b: jax.Array
    dots: tuple[Callable[..., jax.Array], ...] = field(metadata={"static": True})
    axes: tuple[Axes | None, Axes | None] = field(metadata={"static": True})

    @jax.named_scope(ADAPTERS)
    def __call__(self, x: jax.Array) -> jax.Array:
        low = self.dots[0](constrain(x, self.axes[0]), self.a)
        # Each dot runs where its wide operand lies. Only `low` crosses the mesh between them.
        for axes in filter(None, self.axes):
            low = constrain(low, (*axes[:2], None))
        added = self.dots[1](checkpoint_name(low, PROJECTED), self.b)
        return constrain(added, self.axes[1])


class Adapters(nnx.Module):
    """One `Linear`'s adapters: a pair of matrices for each of its `parts`, which are `x @ A @ B`.

    The pairs of a fused projection run as two dots, so its input and its result are read once.
    """

    def __init__(
        self,
        layer: Linear,
        sizes: dict[str, int],
        parts: Sequence[str],
        lora: LoraConfig,
        rngs: nnx.Rngs,
    ) -> None:
        """Create the matrices. `sizes` has all stored parts, and `parts` the adapted ones."""
        assert lora.rank and layer.axes.weight
        self.gain, self.axes = lora.gain, (layer.axes.input, layer.axes.output)
        stored, lead = layer.kernel.get_metadata()["stored"], len(layer.in_shape)
        first, axes = int(stored.by_expert), layer.axes.weight  # Each expert has its own.
        down_axes = (*axes[: first + lead], None)
        up_axes = (*axes[:first], None, *axes[first + lead :])
        experts, outputs = layer.kernel.shape[:first], layer.kernel.shape[first + lead :]
        self.rank_axis = first  # of B
        wide = Wide(dtype=layer.recipe.dtype)
        plain = replace(layer.backend.for_small_dots(), kernels=Kernels.XLA)
        down = Matmul(wide, plain, lead, MatmulAxes(weight=down_axes))
        up = Matmul(wide, plain, 1, MatmulAxes(weight=up_axes))
        self.dots = (_tile_dot, _tile_dot) if stored.by_expert else (down, up)
        # Parts lie along an axis of the output. A single one may join two of the input's instead.
        of_output = -(stored.axis or 0) <= len(outputs)
        down_axis, up_axis = (None, stored.axis) if of_output else (stored.axis, None)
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
            b = jnp.zeros(shape)
            setattr(self, f"{part}_a", nnx.Param(a, role="adapter", axes=down_axes, stored=of_a))
            setattr(self, f"{part}_b", nnx.Param(b, role="adapter", axes=up_axes, stored=of_b))

    @jax.named_scope(ADAPTERS)
    def joined(self) -> LowRank:
        """Join the matrices of all parts. B gets the gain."""
        a = [getattr(self, f"{part}_a")[...] for part, _ in self.margins]
        b = [jnp.pad(getattr(self, f"{part}_b")[...], margins) for part, margins in self.margins]
        matrices = jnp.concatenate(a, axis=-1), self.gain * jnp.concatenate(b, self.rank_axis)
        return LowRank(*matrices, self.dots, self.axes)


class Adapted(nnx.Module):
    """A frozen `Linear` with adapters beside it. A model calls it as it would that layer."""

    fusible = False  # The adapters read the wide input, and add to the wide result.

    def __init__(self, layer: Linear, adapters: Adapters) -> None:
        self.wrapped, self.adapters = layer, adapters

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        with jax.named_scope(str(self.wrapped.scope)):
            return blank(self.project(blank(x, mask), None, None, mask)[0], mask)

    def project(
        self, x: jax.Array, prologue: Prologue | None, gain: Any, mask: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        layer = self.wrapped
        if prologue and layer.backend.kernels.fused:
            inputs, x = produced(layer.matmul(), prologue, (x, gain))
        else:
            inputs = prologue.reference(x, gain) if prologue else x
        y = layer.multiply(inputs, mask)
        return layer.finish(y + self.adapters.joined()(inputs).astype(y.dtype), mask), x

    def matmul(self) -> Matmul:
        return self.wrapped.matmul()

    def matrix(self) -> jax.Array:
        own = self.adapters.joined()
        return self.wrapped.matrix() + jnp.tensordot(own.a, own.b, 1, precision="highest")

    def projection(self) -> Projection:
        return Projection(self.wrapped.held(None), self.adapters.joined())


def _tile_dot(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Multiply one tile of an expert's tokens, inside the experts' own derivative."""
    return jnp.tensordot(x, weight.astype(x.dtype), 1, precision="highest")
