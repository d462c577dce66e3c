"""Weights that do not train, and how a projection's are held at one byte each."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.layout import Layout, with_layout_constraint

from fp8train.kernels.lowering import Lowering
from fp8train.numerics.blocks import Tiling
from fp8train.numerics.fitting import fitted_steps
from fp8train.numerics.observation import Summary
from fp8train.parallel.layout import Axes, constrain
from fp8train.parallel.manual import per_shard, shard_shape
from fp8train.precision.matmul import Matmul, gathered_axes, unlogged
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Recipe, Role, ScaleState
from fp8train.precision.weight import Quantized, Weight

_LEAST_GAIN = 2.0**-40  # An output whose weights are all zeros must not be divided by zero.


class Frozen(nnx.Variable):
    """An array or a `FrozenWeight` that has no gradient and no optimizer state."""


@dataclass(frozen=True)
class Storage:
    """The form in which a frozen kernel is held: in a wide type, or in a recipe's FP8."""

    form: str | Recipe
    lead: int  # how many of the kernel's axes meet the input
    by_expert: bool = False  # whether an axis of experts comes before those

    def hold(self, wide: jax.Array, lowering: Lowering) -> "FrozenWeight":
        """Convert one layer's kernel to this form.

        Where the recipe has one scale for a tensor, each output of a dense layer also gets a gain.
        It is fitted to that output's weights, which lowers their rounding error.
        """
        if isinstance(recipe := self.form, str):
            return FrozenWeight(wide.astype(recipe), self)
        gains = None
        if not (recipe.tiled or self.by_expert):
            steps = fitted_steps(wide, range(self.lead))
            gains = jnp.maximum(steps / steps.max(), _LEAST_GAIN)
            wide, gains = wide / gains, gains.reshape(wide.shape[self.lead :])
        operand, seen = self.for_each(lambda x: _rounded(recipe, x, self.lead, lowering))(wide)
        values = operand.values.astype(recipe.format(Role.WEIGHT).dtype)
        seen = jnp.stack(seen, axis=-1)
        return FrozenWeight(values, self, operand.tiling, operand.scale_inv, seen, gains)

    def for_each(self, function: Any) -> Any:
        """Map a function of one kernel over any experts."""
        return jax.vmap(function) if self.by_expert else function


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FrozenWeight(Weight):
    """A kernel that does not train.

    In a loop over layers, `values` is the whole stack, and each pass reads its `layer` from there.
    A slice that was saved for the backward pass would be a second copy of the model.
    """

    values: Any
    storage: Storage = field(metadata={"static": True})
    tiling: Tiling | None = field(default=None, metadata={"static": True})
    scale_inv: jax.Array | None = None
    seen: jax.Array | None = None  # the `Summary` of its rounding, along the last axis
    gains: jax.Array | None = None
    layer: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def restored(self) -> jax.Array:
        """Dequantize one layer's values to float32, with their gains."""
        return self.gained(self.storage.for_each(Operand.restored)(self._operand))

    def quantize(self, matmul: Matmul, state: ScaleState) -> Quantized:
        """Return the values as they are held, if `matmul`'s recipe has rounded them."""
        held, backend = self._operand, matmul.backend
        if self.seen is None or self.storage.form != matmul.recipe:
            wide = held.values if self.seen is None else held.restored()
            return matmul.operand(wide, Role.WEIGHT, state)
        holder = backend.lowering.value or held.values.dtype
        operand = held.map(lambda values: constrain(values.astype(holder), matmul.axes.weight))
        seen = Summary(*jnp.unstack(self.seen, axis=-1))
        if backend.diagnosing:  # A diagnosis needs the wide values, which are gone.
            return operand, unlogged(matmul.diagnose(held.restored(), Role.WEIGHT, held, seen))
        return operand, seen

    def read(self, axes: Axes | None) -> "FrozenWeight":
        if self.layer is None:
            return self

        def take(stack: jax.Array, layer: jax.Array) -> tuple[jax.Array]:
            values = jax.lax.dynamic_index_in_dim(
                stack, layer, keepdims=False, allow_negative_indices=False
            )
            # Left free, XLA transposes the whole stack for the forward GEMMs, before the loop.
            return (with_layout_constraint(values, Layout(tuple(range(values.ndim)))),)

        arguments = [(self.values, axes or ()), (self.layer, ())]
        (values,) = per_shard(take, arguments, [(self.shape[1:], axes or ())])
        return replace(self, values=values, layer=None)

    def after(self, other: Operand, matmul: Matmul) -> tuple[Weight, Operand]:
        """Delay the read: among unrolled layers, XLA would read each weight early, and keep it.

        One that must be gathered is left free, so that its gather can run beside the layer before.
        """
        axes = matmul.axes.weight or ()
        whole = shard_shape(self.shape, axes) == shard_shape(self.shape, gathered_axes(axes))
        if not (matmul.backend.unroll and whole):
            return self, other
        layer, values = jax.lax.optimization_barrier((self.layer, other.values))
        return replace(self, layer=layer), other._replace(values=values)

    @property
    def _operand(self) -> Operand:
        return Operand(self.values, self.scale_inv, self.tiling)


def serves_one_byte(recipe: Recipe) -> bool:
    """Return whether one FP8 copy of a weight serves the recipe's forward and backward dots."""
    if not recipe.fp8 or recipe.wraps_step:
        return False
    kernel = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    operand = jax.eval_shape(lambda x: _rounded(recipe, x, 1, Lowering.NATIVE)[0], kernel)
    return operand.by_rows is operand.overall is None and operand.scale_inv is not None


def _rounded(recipe: Recipe, wide: jax.Array, lead: int, lowering: Lowering) -> tuple[Operand, Any]:
    """Quantize a kernel with scales from its own values."""
    how: Any = {"lowering": lowering, "probing": True}
    return recipe.operand(wide.astype(jnp.float32), Role.WEIGHT, recipe.init(), lead, **how)
