"""A server's arithmetic: how it rounds the inputs of the projections that are in FP8 or NVFP4."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.models.huggingface import Safetensors
from fp8train.models.stored import Arrays
from fp8train.models.transformer import stored_skeleton
from fp8train.numerics import fp4
from fp8train.numerics.blocks import Tiling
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


def round_tokens(x: jax.Array, lead: int) -> jax.Array:
    """Round to E4M3 under a scale for each token. The first `lead` axes count the tokens."""
    amax = jnp.abs(x.astype(jnp.float32)).max(tuple(range(lead, x.ndim)), keepdims=True)
    scale = scale_for(amax, E4M3.largest, 0)
    return quantize(x, scale, E4M3, jnp.float32) / scale


def round_blocks(x: jax.Array, lead: int, global_scale: jax.Array) -> jax.Array:
    """Round to NVFP4 under a fixed global scale. What lies beyond its range is clipped."""
    found = fp4.to_fp4(x.astype(jnp.float32), Tiling(lead, 1, fp4.BLOCK), 1 / global_scale)
    return found.values * found.steps


@dataclass(frozen=True, kw_only=True)
class Served(Wide):
    """Rounds inputs as a server does, and takes the weights as they are.

    A layer's state has a number for each of the `formats`: NVFP4's global scale, or 1 for FP8.
    Under 0 its input stays wide. So one compiled program serves any choice of wide layers.
    """

    formats: tuple[str, ...] = ()  # of "fp8" and "nvfp4"

    def init(self) -> ScaleState:
        return {dtype: jnp.zeros(()) for dtype in self.formats}

    def operand(
        self, x: jax.Array, role: Role, state: ScaleState, lead: int, **how: Any
    ) -> tuple[Operand, None]:
        for dtype in self.formats if role is Role.INPUT else ():
            scale = state[dtype]
            rounded = round_tokens(x, lead) if dtype == "fp8" else round_blocks(x, lead, scale)
            x = jnp.where(scale > 0, rounded.astype(x.dtype), x)
        return Operand(x.astype(self.dtype)), None


def published_scales(weights: Safetensors, model: ModelConfig, formats: Sequence[str]) -> Arrays:
    """Return the state of `Served` that a model's files ask for.

    A fused projection has one input. It is rounded if all parts are quantized, and then under the
    largest of their global scales, as in vLLM.
    """
    skeleton, found = stored_skeleton(model), dict[str, Any]()
    for path, dtype in itertools.product(skeleton.sites, formats):
        parts = skeleton.parameters[f"{path}.kernel"].parts
        scales = np.array(
            [[weights.input_scale(x.name, layer, dtype) for layer in x.indices] for x in parts]
        )
        found[f"{path}.scales.{dtype}"] = scales.max(0) * scales.all(0)
    return found
