"""The arithmetic of a server that runs FP8 weights on FP8 inputs."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.numerics.formats import E4M3
from fp8train.numerics.quantize import quantize, scale_for
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Role, ScaleState
from fp8train.precision.recipes.wide import Wide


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
