"""Scale propagation through the whole step: the `scalify` recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from fp8train.kernels.lowering import Lowering
from fp8train.numerics.observation import Summary, measure
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Recipe, Role, ScaleState, WideType, register_recipe
from fp8train.scaled.array import ScaledArray
from fp8train.scaled.exponents import Rounding
from fp8train.scaled.ops import data_and_scale
from fp8train.scaled.primitives import rescale_p, round_p, shift_p
from fp8train.scaled.transform import scalify
from fp8train.scaled.value import is_float

# A gated activation multiplies two drifts, and has long tails: under its static scale it
# overflows E4M3. Its maximum goes just below 448.
_GATED_MAXIMUM = 7

# A gradient's terms are correlated, so each projection's sum outgrows √K by some bits. Unchecked,
# that overflows float16 now and then.
_GRADIENT_HEADROOM = 2

# Adam's second moment spans twice the gradient's exponents, and if it underflows the update
# explodes. So a moment's maximum goes to the top of float16's range, not the middle.
_MOMENT_MAXIMUM = 14


@dataclass(frozen=True, kw_only=True)
class Scalify(Recipe):
    """Rounds each operand's data to FP8 under the scale that the operations gave it."""

    dtype: WideType = "float16"
    weights: WideType = "float16"
    moments: WideType = "float16"
    rounding: Rounding = "down"
    scale_dtype: Literal["float32", "bfloat16", "float8_e8m0fnu"] = "float32"
    observes_each_step: ClassVar[bool] = False
    held_bytes: ClassVar[int] = 2

    def quantize(
        self, x: jax.Array, role: Role, state: ScaleState, *, lowering: Lowering, probing: bool
    ) -> tuple[Operand, Summary | None]:
        fmt = self.format(role)
        # On a CPU, XLA would fuse the rounding into transposes and joins, and not vectorize it.
        fence = jax.lax.optimization_barrier if lowering is Lowering.CPU else lambda x: x
        if role is Role.INPUT:
            x = rescale_p.bind(x, norm="max", target=_GATED_MAXIMUM, only_gated=True)
        if role is Role.GRADIENT:
            x = shift_p.bind(fence(x), bits=_GRADIENT_HEADROOM)
        operand = Operand(fence(round_p.bind(x, fmt=fmt, holder=lowering.value)))
        if not probing:
            return operand, None
        multiplier = 1 / data_and_scale(x)[1]
        return operand, measure(x, multiplier, fmt, jointly=lowering is Lowering.CPU)

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def anchored(_: jax.Array, *args: Any) -> Any:
            return function(*args)

        # One scaled argument makes the results scaled, also when the state is being created.
        scaled = scalify(anchored, rounding=self.rounding, scale_dtype=self.scale_dtype)
        return lambda *args: scaled(ScaledArray(jnp.ones(()), 1.0), *args)

    def hold(self, weights: Any, moments: Any) -> tuple[Any, Any]:
        """Rescale each array from its data: from step to step, a static scale could only grow."""

        def weight(x: jax.Array) -> jax.Array:
            return rescale_p.bind(x, norm="l2", target=0).astype(self.weights)

        def moment(x: jax.Array) -> jax.Array:
            if not is_float(x):
                return x
            return rescale_p.bind(x, norm="max", target=_MOMENT_MAXIMUM).astype(self.moments)

        return jax.tree.map(weight, weights), jax.tree.map(moment, moments)


register_recipe("scalify", Scalify)
