"""Current scaling, as NVIDIA's Transformer Engine defines it: the `fp8_current` recipe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from fp8train.numerics.observation import STATISTICS_SCOPE
from fp8train.numerics.quantize import scale_for
from fp8train.precision.recipe import Margin, Recipe, Role, ScaleState, register_recipe


@dataclass(frozen=True, kw_only=True)
class CurrentScaling(Recipe):
    """Scales each tensor by its format's largest value / its own amax / 2^margin.

    Nothing overflows and there is no state, but each cast waits for a pass over its tensor.

    >>> CurrentScaling().init()
    {}
    """

    dtype: Literal["bfloat16", "float32"] = "bfloat16"  # float16 cannot hold a scaled product
    margin: Margin = 0

    def tensor_scale(
        self, role: Role, state: ScaleState, amax: Callable[[], jax.Array]
    ) -> jax.Array:
        with jax.named_scope(STATISTICS_SCOPE):
            found = amax()
        telling = (found > 0) & jnp.isfinite(found)
        return jnp.where(telling, scale_for(found, self.format(role).largest, self.margin), 1.0)


register_recipe("current", CurrentScaling)
