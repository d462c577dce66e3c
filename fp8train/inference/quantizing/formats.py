"""The formats in which an export can be served."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from fp8train.inference.served import quantize_rows, round_tokens
from fp8train.numerics import fp4
from fp8train.numerics.blocks import Tiling
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Recipe, Role, ScaleState
from fp8train.precision.recipes.nvfp4_forward import NVFP4Forward
from fp8train.precision.recipes.wide import Wide


@dataclass(frozen=True, kw_only=True)
class ChannelScaled(Wide):
    """The forward pass of a server in FP8: a scale for each output channel, and for each token."""

    def operand(
        self, x: jax.Array, role: Role, state: ScaleState, lead: int, **how: Any
    ) -> tuple[Operand, None]:
        if role is not Role.WEIGHT:
            return Operand(round_tokens(x, lead).astype(self.dtype)), None
        tiling = Tiling(lead, math.prod(x.shape[:lead]), 1)
        values, scales = quantize_rows(x.reshape(tiling.height, -1).T)
        return Operand(
            values.T.reshape(x.shape), scales.reshape(tiling.grid(x.shape)), tiling
        ), None


class ServingFormat(NamedTuple):
    """What a quantized `--dtype` stands for."""

    name: str
    recipe: Recipe  # whose forward pass rounds weights and inputs to it
    max_shift: float  # the default of `--max-shift`
    block: int = 1  # It must divide the width of a projection's input.
    calibrated: bool = False  # whether a server needs the range of each input beforehand


FP8 = ServingFormat("fp8", ChannelScaled(), max_shift=0.02)
NVFP4 = ServingFormat("nvfp4", NVFP4Forward(), max_shift=0.05, block=fp4.BLOCK, calibrated=True)
SERVING_FORMATS = {form.name: form for form in (FP8, NVFP4)}
