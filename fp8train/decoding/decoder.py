"""The transformer for inference: a layer at a time, with each weight already an operand.

The modules are the trainer's own, in any recipe. They are not stacked and scanned, because a loop
would copy each layer's weights and cache out of the stack for every token.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fp8train.config.model import ModelConfig
from fp8train.kernels.lowering import Lowering
from fp8train.models.base import hold
from fp8train.models.ends import Ends
from fp8train.models.mixer import Mixer
from fp8train.models.packed import Places
from fp8train.models.routing import Routes
from fp8train.models.skeleton import Skeleton, scales_at
from fp8train.models.stored import Arrays, Read
from fp8train.models.template import Template
from fp8train.models.transformer import TransformerBlueprint
from fp8train.parallel.layout import Layout
from fp8train.precision.backend import Backend
from fp8train.precision.experts.exchange import Stream
from fp8train.precision.experts.grouped import GroupedMatmul
from fp8train.precision.matmul import Matmul
from fp8train.precision.operand import Operand, Transposed
from fp8train.precision.recipe import Recipe
from fp8train.precision.weight import PreparedWeight, TrainedWeight, Weight
from fp8train.scaled.array import as_array

_NARROW_FROM = 256  # features. Below it, the weights stay in a CPU's cache anyway.

Mix = Callable[[int, Mixer, Any], Array]
"""Given a layer's index, its mixer and what that has projected: the mixed tokens."""


class DecoderWeights(NamedTuple):
    """A model's arrays, as a decoder holds them. Each kernel is a `PreparedWeight`."""

    ends: Arrays
    layers: list[dict[str, Any]]


class Decoder:
    """Runs a model a layer at a time. `rows`, a step's tokens, decides how a CPU holds weights."""

    def __init__(self, blueprint: TransformerBlueprint, layout: Layout, rows: int) -> None:
        self.blueprint, self.layout = blueprint, layout
        config, recipe = blueprint.config, blueprint.recipe
        lowering = Lowering.for_device(layout.mesh.devices.flat[0])
        narrow = lowering is Lowering.CPU and _narrow_dots_run(config, recipe, layout, rows)
        backend = Backend(Lowering.CPU_NARROW if narrow else lowering, by_token=True)
        self.skeleton = skeleton = Skeleton(blueprint, backend)
        self.ends = Template(functools.partial(Ends, config, recipe, backend))
        kinds = {own: _Kind(skeleton, own, recipe, layout) for own in set(skeleton.stack.templates)}
        self.kinds = [kinds[own] for own in skeleton.stack.templates]
        self.mixers: list[Mixer] = [own.module.mixer for own in skeleton.stack.templates]

    def load(self, read: Read, scales: Mapping[str, Any]) -> DecoderWeights:
        """Read the weights, a layer at a time. Scales that `scales` lacks come from the tensors."""
        skeleton, layout, dtype = self.skeleton, self.layout, self.blueprint.recipe.dtype
        scales = jax.device_get(skeleton.first_scales() | dict(scales))
        layers_of = skeleton.stack.layers_of

        def layer(number: int, kind: _Kind) -> dict[str, Any]:
            stored = {
                part.name: part.place(read, layers_of[name].index(number), layout)
                for name, parameter in kind.parameters.items()
                for part in parameter.parts
            }
            own = {n: scales[n][layers_of[n].index(number)] for n in kind.scales}
            return jax.block_until_ready(kind.prepare(stored, own))

        def end(name: str) -> Array:
            return self.as_end(name, self.ends.describe(name).parts[0].place(whole, None, layout))

        whole = self.blueprint.tuning.whole_tables(read, dtype)
        ends = {name: end(name) for name in self.ends.variables}
        return DecoderWeights(ends, [layer(*each) for each in enumerate(self.kinds)])

    def as_end(self, name: str, x: Array) -> Array:
        """Convert a table to the form that its dot takes. A gain stays in float32."""
        if self.ends.describe(name).role != "table":
            return x.astype("f4")
        x = self.skeleton.backend.lowering.operand(x.astype(self.blueprint.recipe.dtype))
        return x.T if self.transposes(name) else x

    def transposes(self, name: str) -> bool:
        """Whether it holds this table transposed: a CPU's dot is fastest with a row a token."""
        return name == "head" and self.layout.mesh.devices.flat[0].platform == "cpu"

    def run(
        self, weights: DecoderWeights, tokens: Int[Array, "batch seq"], places: Places, mix: Mix
    ) -> tuple[Stream, Routes]:
        """Return what the last layer gives for these tokens, and any experts that they took."""
        ends, lent, chosen = self._ends(weights), dict[str, Any](), dict[int, Array]()
        x = ends.embed(tokens, places, decoding=True)
        by_layer = ends.embed_by_layer(tokens, x, decoding=True)
        for index, (kind, layer) in enumerate(zip(self.kinds, weights.layers, strict=True)):
            block = kind.block(as_array(layer))
            with jax.named_scope(block.mixer_name):
                projected = as_array(kind.begin(layer, x, places, lent))
                mixed, lent = mix(index, block.mixer, projected), lent | block.lends(projected)
            embedded = None if by_layer is None else by_layer[index]
            x, load = kind.finish(layer, x, places.blank(mixed), places, embedded)
            chosen |= {index: load.chosen.astype("int16")} if load else {}
        if not chosen:
            return as_array(x, jnp.float32), None
        none = jnp.full_like(chosen[min(chosen)], -1)
        routes = jnp.stack([chosen.get(index, none) for index in range(len(self.kinds))], 2)
        return as_array(x, jnp.float32), routes

    @jax.named_scope("head")
    def logits(self, weights: DecoderWeights, x: Float[Array, "batch width"]) -> Array:
        """Return the logits of one token of each row."""
        return self._ends(weights).logits(x)

    def _ends(self, weights: DecoderWeights) -> Ends:
        return self.ends({n: x.T if self.transposes(n) else x for n, x in weights.ends.items()})


class _Kind:
    """The layers that have one template. Under `jit`, they share their traces."""

    def __init__(
        self, skeleton: Skeleton, template: Template, recipe: Recipe, layout: Layout
    ) -> None:
        self._skeleton, self._template, self._recipe = skeleton, template, recipe
        every = (skeleton.parameters | skeleton.frozen).items()
        self.parameters = {n: x.of_one_layer for n, x in every if n in template.variables}
        self.scales = [name for name in skeleton.scale_shapes if name in template.variables]
        self.begin = jax.jit(recipe.wrap(lambda own, *args: self.block(own).begin(*args)[0]))
        self.finish = jax.jit(recipe.wrap(lambda own, *args: self.block(own).finish(*args)))
        self.prepare = layout.jit(recipe.wrap(self._prepare))

    def block(self, arrays: Mapping[str, Any]) -> Any:
        """Build the layer around its arrays. With no backward pass, it needs no probes."""
        return self._template({**dict.fromkeys(self._template.variables), **arrays})

    def _prepare(self, stored: Arrays, scales: Arrays) -> dict[str, Any]:
        skeleton, as_float32 = self._skeleton, as_array(stored, jnp.float32)
        wide = {name: parameter.join(as_float32) for name, parameter in self.parameters.items()}
        frozen = {n: hold(skeleton, n, wide.pop(n)) for n in skeleton.frozen if n in wide}
        arrays = self._recipe.hold(wide, {})[0] | frozen | scales
        for path, linear in self._template.linears.items():
            name = f"{path}.kernel"
            arrays[name] = prepared(linear.matmul(), arrays[name], scales_at(path, scales))
        return arrays


def prepared(matmul: Matmul, held: Weight | Array, scales: Arrays) -> PreparedWeight:
    """Round one layer's kernel as training does, and lay it out for decoding."""
    weight = held if isinstance(held, Weight) else TrainedWeight(held).astype("float32")
    operand = matmul.weight_operand(weight, scales)[0].over_rows()
    return PreparedWeight((_laid_out(operand, matmul), None), weight.gains)


def _laid_out(operand: Operand, matmul: Matmul) -> Operand:
    """Put a weight's operand in the form in which its forward dot is fastest."""
    if isinstance(matmul, GroupedMatmul):  # Its loop over tiles takes it as it is.
        return operand
    if matmul.recipe.tiled:  # Its dot runs wide, so the scales go in once, and exactly.
        operand = operand.untiled(matmul.recipe.dtype)
    if matmul.native:  # FP8 GEMMs take the contracted axes last.
        order = np.roll(np.arange(operand.values.ndim), -matmul.contracted).tolist()
        return Operand(operand.values.transpose(order), operand.scale_inv, Transposed())
    return operand.map(matmul.backend.lowering.operand)


def _narrow_dots_run(config: ModelConfig, recipe: Recipe, layout: Layout, rows: int) -> bool:
    """Return whether bfloat16 dots run, and pay, on this CPU. One row is faster in float32."""
    assert config.mlp_width and config.head_dim
    size = min(config.width, config.mlp_width, config.heads * config.head_dim)
    if config.experts or config.kv_rank or config.layer_embedding_width:  # Some dots are too small.
        return False
    if rows == 1 or size < _NARROW_FROM or layout.mesh.size > 1 or recipe.dtype != "bfloat16":
        return False
    x, weight = (np.zeros((n, _NARROW_FROM), jnp.bfloat16) for n in (2, _NARROW_FROM))
    try:
        jnp.einsum("bw,vw->bv", x, weight, preferred_element_type=jnp.float32).block_until_ready()
    except RuntimeError:
        return False
    return True
