"""The arithmetic of a server in FP8: weights with a scale for each row, and inputs by token."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.numerics.fitting import fitted_steps
from fp8train.numerics.formats import E4M3
from fp8train.numerics.quantize import quantize, scale_for
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Role, ScaleState
from fp8train.precision.recipes.wide import Wide


@jax.jit
def quantize_rows(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Quantize a weight to E4M3, with a float32 scale for each row. Nothing overflows.

    Each scale is also a bfloat16 value, since `transformers` holds it in the model's type.
    """

    def rounded_up(x: jax.Array) -> jax.Array:
        return ((x.view(jnp.uint32) + 0xFFFF) >> 16 << 16).view(jnp.float32)

    scales = fitted_steps(weight, (1,), rounded_up)
    return quantize(weight.astype(jnp.float32) / scales, jnp.float32(1), E4M3), scales


@dataclass(frozen=True, kw_only=True)
class TokenScaled(Wide):
    """Rounds each token's input to E4M3 under a scale of its own, as a server does."""

    def operand(
        self, x: jax.Array, role: Role, state: ScaleState, lead: int, **how: Any
    ) -> tuple[Operand, None]:
        if role is Role.INPUT:
            amax = jnp.abs(x.astype(jnp.float32)).max(tuple(range(lead, x.ndim)), keepdims=True)
            scale = scale_for(amax, E4M3.largest, 0)
            x = quantize(x, scale, E4M3, how["lowering"].value).astype(jnp.float32) / scale
        return Operand(x.astype(self.dtype)), None
