"""Delayed scaling, as NVIDIA's Transformer Engine defines it: the `fp8` recipe."""

from dataclasses import dataclass
from typing import Annotated, Literal

import jax
import jax.numpy as jnp

from fp8train.config.parse import Range
from fp8train.kernels.lowering import Lowering
from fp8train.numerics.observation import Summary, amax_of, summarize
from fp8train.numerics.quantize import scale_for
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Margin, Recipe, Role, ScaleState, register_recipe


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(Recipe):
    """Scales each tensor by its format's largest value / amax / 2^margin.

    The amax is the largest of the last `history` steps, so a cast never waits for a reduction.

    >>> DelayedScaling(history=16).init()["history"].shape  # input, weight, gradient
    (3, 16)
    """

    dtype: Literal["bfloat16", "float32"] = "bfloat16"  # float16 cannot hold a scaled product
    margin: Margin = 0
    history: Annotated[int, Range(lambda n: 1 <= n <= 65_536, "from 1 to 65,536")] = 1024

    def init(self) -> ScaleState:
        return {
            "scale": jnp.zeros(len(Role), jnp.float32),
            "history": jnp.zeros((len(Role), self.history), jnp.float32),  # newest first
        }

    def quantize(
        self, x: jax.Array, role: Role, state: ScaleState, *, lowering: Lowering, probing: bool
    ) -> tuple[Operand, Summary]:
        scale = self.tensor_scale(role, state)
        if probing:
            from_x = scale_for(amax_of(x), self.format(role).largest, self.margin)
            scale = jnp.where(state["scale"][role] > 0, scale, from_x)
        return self._cast(x, role, scale, lowering)

    def tensor_scale(self, role: Role, state: ScaleState, amax: object = None) -> jax.Array:
        # Calibration leaves a scale unset only for an all-zero tensor, which any scale fits.
        return jnp.where(state["scale"][role] > 0, state["scale"][role], 1.0)

    def update(self, state: ScaleState, observations: jax.Array) -> ScaleState:
        amax = summarize(observations).amax
        # A tensor that was unseen, all zero or not finite says nothing about the next one.
        telling = (amax > 0) & jnp.isfinite(amax)
        shifted = jnp.concatenate([amax[..., None], state["history"][..., :-1]], axis=-1)
        history = jnp.where(telling[..., None], shifted, state["history"])
        largest = jnp.broadcast_to(jnp.float32([self.format(r).largest for r in Role]), amax.shape)
        scale = scale_for(history.max(axis=-1), largest, self.margin)
        return {"scale": jnp.where(telling, scale, state["scale"]), "history": history}


register_recipe("delayed", DelayedScaling)
