"""A plugin for `benchmarks.fp4_tuning`: `nvfp4_forward`, with ingredients that it lacks."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from fp8train import Role, register_recipe
from fp8train.kernels.lowering import Lowering
from fp8train.numerics import fp4
from fp8train.numerics.blocks import Tiling
from fp8train.numerics.observation import Summary
from fp8train.precision.operand import Operand
from fp8train.precision.recipes.nvfp4_forward import NVFP4Forward


@dataclass(frozen=True, kw_only=True)
class Variant(NVFP4Forward):
    """With its defaults, this is `nvfp4_forward`."""

    token_scales: bool = False  # whether each token's input has a float32 outer scale
    searched_inputs: bool = False  # whether inputs get four over six
    wide_backward: bool = False  # whether the backward pass casts the unrounded tensors

    def to_fp4(
        self, x: jax.Array, role: Role, tiling: Tiling, lowering: Lowering
    ) -> tuple[Operand, Summary]:
        operand, seen = super().to_fp4(x, role, tiling, lowering)
        if role is Role.WEIGHT or not (self.token_scales or self.searched_inputs):
            return operand, seen
        x, top = x.astype(jnp.float32), 4 if self.searched_inputs else 6
        outer, each = fp4.binary_outer_scale(seen.amax, top), jnp.ones((1,) * x.ndim)
        if self.token_scales:
            amax = jnp.abs(x).max(range(tiling.lead, x.ndim), keepdims=True)
            outer, each = jnp.float32(1), fp4.outer_scale(amax * (6 / top))
        found = (fp4.four_over_six if self.searched_inputs else fp4.to_fp4)(x / each, tiling, outer)
        scales = found.scales * tiling.amax(jnp.broadcast_to(each, x.shape))
        return operand._replace(values=found.values, scale_inv=scales, overall=outer), seen

    def for_backward(self, x: jax.Array, role: Role, rounded: Operand) -> jax.Array:
        return x if self.wide_backward else rounded.restored()


register_recipe("fp4_variant", Variant)
