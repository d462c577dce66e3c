"""Weights that do not train, and how a projection's are held at one byte each."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.layout import Layout, with_layout_constraint

from fp8train.kernels.lowering import Lowering
from fp8train.numerics.fitting import fitted_steps
from fp8train.numerics.observation import Summary
from fp8train.parallel.layout import Axes
from fp8train.parallel.manual import per_shard
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Recipe, Role

_LEAST_GAIN = 2.0**-40  # An output whose weights are all zeros must not be divided by zero.


class Frozen(nnx.Variable):
    """An array of the base. Not an `nnx.Param`, so it has no gradient and no optimizer state."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FrozenKernel:
    """A frozen kernel, as a matmul takes it.

    In a loop over layers, `operand.values` is the whole stack. Each pass then reads its `layer`
    from there: a slice that was saved for the backward pass would be a second copy of the base.
    """

    operand: Operand
    seen: Summary | None = None  # what rounding it showed
    layer: jax.Array | None = None
    rounded_by: Recipe | None = field(default=None, metadata={"static": True})

    def read(self, axes: Axes) -> Operand:
        """This layer's values and scales. `axes` are those of one layer."""
        if self.layer is None:
            return self.operand

        def take(stack: jax.Array, layer: jax.Array) -> tuple[jax.Array]:
            values = jax.lax.dynamic_index_in_dim(
                stack, layer, keepdims=False, allow_negative_indices=False
            )
            # Left free, XLA transposes the whole stack for the forward GEMMs, before the loop.
            return (with_layout_constraint(values, Layout(tuple(range(values.ndim)))),)

        stack = self.operand.values
        (values,) = per_shard(take, [(stack, axes), (self.layer, ())], [(stack.shape[1:], axes)])
        return self.operand._replace(values=values)


class Rounding(nnx.Module):
    """What goes with a kernel that is held in FP8: its scales, and what rounding it showed.

    Where the recipe has one scale for a tensor, each output also has a gain, which multiplies the
    GEMM's result. It is fitted to that output's weights, which lowers their rounding error.
    """

    def __init__(
        self, recipe: Recipe, shape: tuple[int, ...], lead: int, *, by_expert: bool = False
    ) -> None:
        """If `by_expert`, the kernel's first axis is that of experts, which have no gains."""
        self.recipe, self.lead, self.by_expert = recipe, lead, by_expert
        experts, shape = shape[:by_expert], shape[by_expert:]
        operand = operand_shapes(recipe, shape, lead)
        assert operand.scale_inv is not None
        self.form, self.dtype = nnx.static(operand.form), operand.values.dtype.name
        self.scale_inv = Frozen(jnp.ones(experts + operand.scale_inv.shape))
        plain = recipe.tiled or by_expert
        self.gains = nnx.data(None if plain else Frozen(jnp.ones(shape[lead:])))
        self.seen = Frozen(jnp.zeros((*experts, len(Summary._fields))))

    def apply(self, wide: jax.Array, lowering: Lowering) -> tuple[jax.Array, dict[str, Any]]:
        """One layer's kernel in FP8, and this module's arrays for it."""
        own: dict[str, Any] = {}
        if self.gains is not None:
            steps = fitted_steps(wide, range(self.lead))
            gains = jnp.maximum(steps / steps.max(), _LEAST_GAIN)
            wide, own["gains"] = wide / gains, gains.reshape(wide.shape[self.lead :])
        operand, seen = self._each(lambda x: _rounded(self.recipe, x, self.lead, lowering))(wide)
        own |= {"scale_inv": operand.scale_inv, "seen": jnp.stack(seen, axis=-1)}
        return operand.values.astype(self.dtype), own

    def restored(self, values: jax.Array, scale_inv: jax.Array) -> jax.Array:
        """One layer's rounded kernel in float32, without its gains."""
        return self._each(Operand.restored)(Operand(values, scale_inv, self.form))

    def _each(self, function: Any) -> Any:
        return jax.vmap(function) if self.by_expert else function

    def gained(self, y: jax.Array) -> jax.Array:
        """The result of a matmul with the rounded values, as that with the weights."""
        return y if self.gains is None else with_gains(y, self.gains[...]).astype(y.dtype)

    def of(self, kernel: FrozenKernel) -> FrozenKernel:
        """`kernel`, whose values are in FP8, with its scales."""
        operand = Operand(kernel.operand.values, self.scale_inv[...], self.form)
        seen = Summary(*jnp.unstack(self.seen[...], axis=-1))
        return replace(kernel, operand=operand, seen=seen, rounded_by=self.recipe)


def with_gains(x: jax.Array, gains: jax.Array) -> jax.Array:
    """`x`, whose last axes are the outputs, times their gains, in float32."""
    return x.astype(jnp.float32) * jnp.broadcast_to(gains, x.shape)


def operand_shapes(recipe: Recipe, shape: tuple[int, ...], lead: int) -> Operand:
    """The shapes of what `recipe` makes of a kernel, whose first `lead` axes meet the input."""
    kernel = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.eval_shape(lambda x: _rounded(recipe, x, lead, Lowering.NATIVE)[0], kernel)


def serves_one_byte(recipe: Recipe) -> bool:
    """Whether one FP8 copy of a weight serves the recipe's forward and backward dots alike."""
    if not (recipe.fp8 and recipe.allows_kernels):
        return False
    operand = operand_shapes(recipe, (256, 256), 1)
    return operand.by_rows is operand.overall is None and operand.scale_inv is not None


def _rounded(recipe: Recipe, wide: jax.Array, lead: int, lowering: Lowering) -> tuple[Operand, Any]:
    """With no state yet, a recipe takes its scales from the tensor."""
    how: Any = {"lowering": lowering, "probing": True}
    return recipe.operand(wide.astype(jnp.float32), Role.WEIGHT, recipe.init(), lead, **how)
