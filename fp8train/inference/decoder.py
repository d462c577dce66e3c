"""The transformer for inference: a layer at a time, with each weight already an operand.

The modules are the trainer's own, in any recipe. They are not stacked and scanned, because a loop
would copy each layer's weights and cache out of the stack for every token.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.config.lora import LoraConfig
from fp8train.config.model import ModelConfig
from fp8train.config.rope import Rope
from fp8train.kernels.attention import Keys, Queries
from fp8train.kernels.lowering import Lowering
from fp8train.models.base import hold
from fp8train.models.packed import Places
from fp8train.models.skeleton import Skeleton, named
from fp8train.models.stored import STACK, Arrays, Read
from fp8train.models.token_rows import with_rows
from fp8train.models.transformer import Block, Ends, Stream
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from fp8train.precision.experts.linear import ExpertLinear
from fp8train.precision.linear import Scales
from fp8train.precision.operand import Operand, Transposed
from fp8train.precision.recipe import Recipe
from fp8train.precision.scales import linears
from fp8train.precision.stacks import recipe_map
from fp8train.scaled.array import as_array

_NARROW_FROM = 256  # features. Below it, the weights stay in a CPU's cache anyway.

Mix = Callable[[int, Queries, Keys, Keys], Queries]
"""Attention in the layer of that index: the one place where tokens meet."""


class Layer(NamedTuple):
    """One layer's arrays."""

    operands: dict[str, Operand]  # each projection's, quantized once and laid out for its dot
    small: Arrays  # gains, biases and adapters
    scales: Arrays


class Weights(NamedTuple):
    """A model's arrays, as a decoder holds them."""

    ends: Arrays
    layers: list[Layer]


class Decoder:
    """Runs a model a layer at a time. `rows`, a step's tokens, decides how a CPU holds weights."""

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        layout: Layout,
        rows: int,
        lora: LoraConfig | None = None,
    ) -> None:
        self.config, self.recipe, self.layout = config, recipe, layout
        self._tokens = lora.tokens if lora else None
        self.lowering = Lowering.for_device(layout.mesh.devices.flat[0])
        narrow = self.lowering is Lowering.CPU and _narrow_dots_run(config, recipe, layout, rows)
        self._backend = backend = Backend(
            Lowering.CPU_NARROW if narrow else self.lowering, by_token=True
        )
        self.ends = Skeleton(lambda own: Ends(config, recipe, own, jax.random.key(0)), backend)
        sites = list(Skeleton(lambda own: Block(config, recipe, own, nnx.Rngs(0)), backend).linears)
        recipes = zip(*recipe_map(recipe, sites, config.layers).values(), strict=True)
        by_layer = list(zip(recipes, config.ropes, strict=True))
        kinds = {
            (own, rope): _Kind(
                config, recipe, dict(zip(sites, own, strict=True)), rope, backend, layout, lora
            )
            for own, rope in set(by_layer)
        }
        self.kinds = [kinds[own] for own in by_layer]

    def load(self, read: Read, scales: Mapping[str, Any]) -> Weights:
        """Read the weights, a layer at a time. Scales that `scales` lacks come from the tensors."""
        kept = {n.removeprefix(STACK): x for n, x in scales.items() if ".scales." in n}

        def layer(index: int, kind: _Kind) -> Layer:
            def own(name: str, _: Any) -> Any:
                return read(STACK + name, index)

            stored = {n: part.place(own, None, self.layout) for n, part in kind.block.parts.items()}
            saved = kind.block.scales({name: x[index] for name, x in kept.items()})
            return jax.block_until_ready(kind.prepare(stored, saved))

        def rounded(x: Array) -> Array:
            """A table as its dot takes it. A gain stays in float32."""
            table = self._backend.lowering.operand(x.astype(self.recipe.dtype))
            return table if x.ndim > 1 else x.astype(jnp.float32)

        whole = with_rows(read, self._tokens, self.recipe.dtype)
        ends = {n: rounded(x.place(whole, None, self.layout)) for n, x in self.ends.parts.items()}
        return Weights(_head_transposed(ends), [layer(*each) for each in enumerate(self.kinds)])

    def run(
        self, weights: Weights, tokens: Int[Array, "batch seq"], places: Places, mix: Mix
    ) -> Stream:
        """What the last layer gives for these tokens."""
        x = self._ends(weights).embed(tokens, places, frozen=True)
        for index, (kind, layer) in enumerate(zip(self.kinds, weights.layers, strict=True)):
            mixed = places.blank(mix(index, *as_array(kind.begin(layer, x, places)[:3])))
            x = kind.finish(layer, x, mixed, places)
        return as_array(x, jnp.float32)

    def logits(self, weights: Weights, x: Float[Array, "batch width"]) -> Array:
        """The logits of one token of each row."""
        return self._ends(weights).logits(x)

    def _ends(self, weights: Weights) -> Ends:
        return self.ends.assemble(_head_transposed(weights.ends), {})


def _head_transposed(ends: Arrays) -> Arrays:
    """A CPU's dot is fastest with a row for each token, as in an embedding that is tied."""
    return {name: x.T if name == "head" else x for name, x in ends.items()}


class _Kind:
    """The layers that have the same recipes and RoPE. Under `jit`, they share their traces."""

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        by_site: Mapping[str, Recipe],
        rope: Rope,
        backend: Backend,
        layout: Layout,
        lora: LoraConfig | None,
    ) -> None:
        def create(backend: Backend) -> Block:
            block = Block(config, recipe, backend, nnx.Rngs(0), lora)
            for site, linear in linears(block).items():
                linear.assign([by_site[site]])
            return block

        self.block, self._recipe, self._dots = Skeleton(create, backend), recipe, backend.lowering
        self.begin = jax.jit(
            recipe.wrap(lambda own, x, places: self._assemble(own).begin(x, places, rope))
        )
        self.finish = jax.jit(recipe.wrap(lambda own, *args: self._assemble(own).finish(*args)[0]))
        self.prepare = layout.jit(recipe.wrap(self._prepare))

    def _prepare(self, stored: Arrays, scales: Arrays) -> Layer:
        wide = {name: x.astype(jnp.float32) for name, x in stored.items()}
        weights, _ = self._recipe.hold(self.block.join(wide), {})
        for name, parameter in self.block.frozen.items():
            weights |= hold(self.block, name, parameter.join(wide))
        block = self.block.assemble(weights, scales, probing=True)
        operands = {}
        for name, linear in linears(block).items():
            operand = linear.prepare_weight()[0].over_rows()  # as the forward pass reads it
            if isinstance(linear, ExpertLinear):  # Its loop over tiles takes it as it is.
                operands[name] = operand
                continue
            if linear.recipe.tiled:  # Its dot runs wide, so the scales go in once, and exactly.
                operand = operand.untiled(linear.recipe.dtype)
            operands[name] = operand.map(self._dots.operand)
            if linear.matmul(linear.recipe).native:  # FP8 GEMMs take the contracted axes last.
                order = np.roll(np.arange(operand.values.ndim), -len(linear.in_shape)).tolist()
                operands[name] = Operand(
                    operand.values.transpose(order), operand.scale_inv, Transposed()
                )
        return Layer(
            operands,
            {name: x for name, x in weights.items() if not name.endswith(".kernel")},
            named(block, Scales),
        )

    def _assemble(self, layer: Layer) -> Block:
        # Nothing reads a kernel whose operand is ready, so XLA drops these zeros.
        zeros = optax.tree.zeros_like(self.block.weight_shapes | self.block.frozen_shapes)
        ready = {name: (operand, None) for name, operand in layer.operands.items()}
        return self.block.assemble(zeros | layer.small, layer.scales, ready, probing=True)


def _narrow_dots_run(config: ModelConfig, recipe: Recipe, layout: Layout, rows: int) -> bool:
    """Whether bfloat16 dots run, and pay, on this CPU. One row is faster in float32."""
    assert config.mlp_width and config.head_dim
    size = min(config.width, config.mlp_width, config.heads * config.head_dim)
    if config.experts:  # A tile's dots are too small.
        return False
    if rows == 1 or size < _NARROW_FROM or layout.mesh.size > 1 or recipe.dtype != "bfloat16":
        return False
    x, weight = (np.zeros((n, _NARROW_FROM), jnp.bfloat16) for n in (2, _NARROW_FROM))
    try:
        jnp.einsum("bw,vw->bv", x, weight, preferred_element_type=jnp.float32).block_until_ready()
    except RuntimeError:
        return False
    return True
