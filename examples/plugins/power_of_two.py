"""A recipe: current scaling with scales that are powers of two, so that scaling never rounds.

fp8train train 'plugins=[examples.plugins.power_of_two]' precision.recipe=power_of_two
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fp8train


@dataclass(frozen=True, kw_only=True)
class PowerOfTwo(fp8train.Recipe):
    """The largest power of two under which a tensor fits its format, less `headroom` bits."""

    headroom: int = 0

    def tensor_scale(
        self, role: fp8train.Role, state: Any, amax: Callable[[], jax.Array]
    ) -> jax.Array:
        fitting = self.format(role).largest / jnp.maximum(amax(), 1e-30)
        return jnp.ldexp(jnp.float32(1), jnp.frexp(fitting)[1] - 1 - self.headroom)


fp8train.register_recipe("power_of_two", PowerOfTwo)
