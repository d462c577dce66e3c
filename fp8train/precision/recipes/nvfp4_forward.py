"""NVFP4 in the forward pass, as a server runs it, and MXFP8 in the backward pass."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fp8train.config.parse import Share
from fp8train.kernels.fp4_cast import Scheme
from fp8train.kernels.lowering import Lowering
from fp8train.kernels.microblocks import MX_BLOCK
from fp8train.numerics import fp4
from fp8train.numerics.blocks import Tiling
from fp8train.numerics.formats import E2M1, E4M3, Format
from fp8train.numerics.observation import STATISTICS_SCOPE, Summary, amax_of
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Recipe, Role, ScaleState, register_recipe
from fp8train.precision.recipes.mx import MXFP8
from fp8train.precision.recipes.nvfp4 import as_operand
from fp8train.precision.tiled import TiledRecipe, quantize_tiles


@dataclass(frozen=True, kw_only=True)
class NVFP4Forward(TiledRecipe):
    """Rounds inputs and weights to NVFP4, in blocks of 16 inputs, and gradients to MXFP8.

    The backward pass reads the forward pass's rounded values, cast again to MXFP8. So its gradients
    are those of the model that is served. There is no state, and nothing is random.

    >>> [NVFP4Forward().for_layer(layer, 8).name for layer in (6, 7)]
    ['nvfp4_forward', 'mx']
    """

    four_over_six: bool = True  # whether a block of weights may put its largest value at 4
    wide_share: Share = 0.15  # of the layers, from the last, which run in MXFP8
    microscaled: ClassVar[bool] = True

    def tile(self, role: Role) -> tuple[int, int]:
        return 1, MX_BLOCK if role is Role.GRADIENT else fp4.BLOCK

    def format(self, role: Role) -> Format:
        return E4M3 if role is Role.GRADIENT else E2M1

    def fp4_scheme(self, role: Role) -> Scheme | None:
        return None if role is Role.GRADIENT else Scheme(E4M3)

    def outer_scale(self, amax: jax.Array) -> jax.Array:
        return fp4.binary_outer_scale(amax)

    def for_layer(self, layer: int, depth: int) -> Recipe:
        if layer < depth - round(self.wide_share * depth):
            return replace(self, per_layer=())
        return MXFP8(dtype=self.dtype, bf16_reduction=self.bf16_reduction)

    def quantize(
        self, x: jax.Array, role: Role, state: ScaleState, *, lowering: Lowering, probing: bool
    ) -> tuple[Operand, Summary]:
        tiling = Tiling(x.ndim - 1, *self.tile(role))
        if role is Role.GRADIENT:
            return quantize_tiles(x, tiling, lowering)
        return self.to_fp4(x, role, tiling, lowering)

    def operand(
        self, x: jax.Array, role: Role, state: ScaleState, lead: int, **how: Any
    ) -> tuple[Operand, Summary]:
        if role is Role.GRADIENT:
            return super().operand(x, role, state, lead, **how)
        # The forward pass contracts an input's columns, and a weight's rows.
        across, along = Tiling(lead, 1, fp4.BLOCK), Tiling(lead, MX_BLOCK, 1)
        if role is Role.WEIGHT:
            across, along = Tiling(lead, fp4.BLOCK, 1), Tiling(lead, 1, MX_BLOCK)
        forward, seen = self.to_fp4(x, role, across, how["lowering"])
        backward, _ = quantize_tiles(self.for_backward(x, role, forward), along, how["lowering"])
        columns, rows = (backward, forward) if role is Role.WEIGHT else (forward, backward)
        return columns._replace(by_rows=rows), seen

    def to_fp4(
        self, x: jax.Array, role: Role, tiling: Tiling, lowering: Lowering
    ) -> tuple[Operand, Summary]:
        """Round an input or a weight for the forward pass."""
        x = x.astype(jnp.float32)
        with jax.named_scope(STATISTICS_SCOPE):
            amax = amax_of(x)
        searches = self.four_over_six and role is Role.WEIGHT
        outer = fp4.binary_outer_scale(amax, 4 if searches else E2M1.largest)
        found = (fp4.four_over_six if searches else fp4.to_fp4)(x, tiling, outer)
        return as_operand(x, found, tiling, amax, outer, lowering)

    def for_backward(self, x: jax.Array, role: Role, rounded: Operand) -> jax.Array:
        """Return the values that the backward pass takes of `x`, which was `rounded`."""
        return rounded.restored()


register_recipe("nvfp4_forward", NVFP4Forward)
