"""The transformer for inference: a layer at a time, with each weight already an operand.

The blocks are the trainer's own, in any recipe. They are not stacked and scanned, because a loop
would copy each layer's weights and cache out of the stack for every token.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.config.model import ModelConfig
from fp8train.kernels.attention import Keys, Queries
from fp8train.kernels.lowering import Lowering
from fp8train.models import stored as portable
from fp8train.models.packed import Places
from fp8train.models.skeleton import Arrays, Skeleton, named
from fp8train.models.transformer import STREAM, Block, Stream
from fp8train.parallel.layout import Layout, constrain
from fp8train.precision.linear import Scales
from fp8train.precision.operand import Operand, Transposed
from fp8train.precision.prologue import Norm
from fp8train.precision.recipe import Recipe
from fp8train.precision.scales import linears
from fp8train.precision.stacks import recipe_map
from fp8train.scaled.array import as_array

_NARROW_FROM = 256  # features. Below it, the weights stay in a CPU's cache anyway.

Mix = Callable[[int, Queries, Keys, Keys], Queries]
"""Attention in the layer of that index: the one place where tokens meet."""


class Layer(NamedTuple):
    operands: dict[
        str, Operand
    ]  # each projection's weight, quantized once, and laid out for its dot
    small: Arrays  # gains and biases
    scales: Arrays


class Weights(NamedTuple):
    embedding: Float[Array, "vocab width"]
    layers: list[Layer]
    final_norm: Float[Array, "width"]
    head: Float[Array, "vocab width"] | None  # None if it is the embedding


class Decoder:
    """`rows` is how many tokens a step will take, which decides how a CPU holds weights."""

    def __init__(self, config: ModelConfig, recipe: Recipe, layout: Layout, rows: int) -> None:
        self.config, self.recipe, self.layout = config, recipe, layout
        self.lowering = Lowering.for_device(layout.mesh.devices.flat[0])
        narrow = self.lowering is Lowering.CPU and _narrow_dots_run(config, recipe, layout, rows)
        self._dots = Lowering.CPU_NARROW if narrow else self.lowering
        sites = list(Skeleton(lambda: Block(config, recipe, nnx.Rngs(0))).linears)
        by_layer = list(zip(*recipe_map(recipe, sites, config.layers).values(), strict=True))
        kinds = {
            own: _Kind(config, recipe, dict(zip(sites, own, strict=True)), self._dots, layout)
            for own in set(by_layer)
        }
        self.kinds = [kinds[own] for own in by_layer]

    def load(self, read: portable.Read, scales: Mapping[str, Any]) -> Weights:
        """A layer at a time. `scales` are a run's; any that it lacks come from the tensors."""
        names = list(portable.shapes(self.config))
        kept = {n.removeprefix("layers."): x for n, x in scales.items() if ".scales." in n}

        def layer(index: int) -> Layer:
            stacked = (name for name in names if name.startswith("layers."))
            stored = {name: portable.place(read, name, index, self.layout) for name in stacked}
            kind = self.kinds[index]
            own = kind.block.scales({name: x[index] for name, x in kept.items()})
            return jax.block_until_ready(kind.prepare(stored, own))

        def table(name: str) -> Array:
            stored = portable.place(read, name, None, self.layout)
            return self._dots.operand(stored.astype(self.recipe.dtype))

        return Weights(
            table("embedding"),
            [layer(index) for index in range(self.config.layers)],
            portable.place(read, "final_norm.weight", None, self.layout).astype(jnp.float32),
            table("head").T if "head" in names else None,
        )

    def run(
        self, weights: Weights, tokens: Int[Array, "batch seq"], places: Places, mix: Mix
    ) -> Stream:
        """What the last block gives."""
        x = constrain(places.blank(weights.embedding[tokens]).astype(self.recipe.dtype), STREAM)
        for index, (kind, layer) in enumerate(zip(self.kinds, weights.layers, strict=True)):
            mixed = places.blank(mix(index, *as_array(kind.begin(layer, x, places)[:3])))
            x = kind.finish(layer, x, mixed, places)
        return as_array(x, jnp.float32)

    def logits(self, weights: Weights, x: Float[Array, "batch width"]) -> Array:
        x = Norm(self.config.norm_eps).reference(x, weights.final_norm).astype(self.recipe.dtype)
        head = weights.embedding if weights.head is None else weights.head
        return jnp.einsum(
            "bw,vw->bv",
            self._dots.operand(x),
            head,
            precision="highest" if x.dtype == jnp.float32 else None,
            preferred_element_type=jnp.float32,
        )


class _Kind:
    """The layers that have the same recipe at each site. Under `jit`, they share their traces."""

    def __init__(
        self,
        config: ModelConfig,
        recipe: Recipe,
        by_site: Mapping[str, Recipe],
        dots: Lowering,
        layout: Layout,
    ) -> None:
        def create() -> Block:
            block = Block(config, recipe, nnx.Rngs(0))
            for site, linear in linears(block).items():
                linear.assign([by_site[site]])
            return block

        self.block, self._recipe, self._dots = Skeleton(create, lowering=dots), recipe, dots
        self.begin = jax.jit(recipe.wrap(lambda own, *args: self._assemble(own).begin(*args)))
        self.finish = jax.jit(recipe.wrap(lambda own, *args: self._assemble(own).finish(*args)))
        self.prepare = layout.jit(recipe.wrap(self._prepare))

    def _prepare(self, stored: Arrays, scales: Arrays) -> Layer:
        fused = portable.from_portable({name: x.astype(jnp.float32) for name, x in stored.items()})
        weights, _ = self._recipe.hold({n.removeprefix("layers."): x for n, x in fused.items()}, {})
        block = self.block.assemble(weights, scales, probing=True)
        operands = {}
        for name, linear in linears(block).items():
            operand = linear.prepare_weight()[0].over_rows()  # as the forward pass reads it
            if linear.recipe.tiled:  # Its dot runs wide, so the scales go in once, and exactly.
                operand = Operand(operand.restored().astype(linear.recipe.dtype))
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
        zeros = {name: jnp.zeros(x.shape) for name, x in self.block.weight_shapes.items()}
        block = self.block.assemble(zeros | layer.small, layer.scales, probing=True)
        for name, linear in linears(block).items():
            linear.ready = nnx.data((layer.operands[name], None))
        return block


def _narrow_dots_run(config: ModelConfig, recipe: Recipe, layout: Layout, rows: int) -> bool:
    """On a CPU. Tried, not predicted: it depends on the processor. One row is faster in float32."""
    assert config.mlp_width and config.head_dim
    size = min(config.width, config.mlp_width, config.heads * config.head_dim)
    if rows == 1 or size < _NARROW_FROM or layout.mesh.size > 1 or recipe.dtype != "bfloat16":
        return False
    x, weight = (np.zeros((n, _NARROW_FROM), jnp.bfloat16) for n in (2, _NARROW_FROM))
    try:
        jnp.einsum("bw,vw->bv", x, weight, preferred_element_type=jnp.float32).block_until_ready()
    except RuntimeError:
        return False
    return True
