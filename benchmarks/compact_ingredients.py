"""A plugin for `benchmarks.compact`. It changes the ingredient that COMPACT_VARIANT names."""

import os
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.numerics import compact
from fp8train.numerics.noise import hashed
from fp8train.optim.compact_state import CODES

VARIABLE = "COMPACT_VARIANT"
_split, _encode = compact.split, compact.encode


def _high_only(x: jax.Array, noise: Any) -> tuple[jax.Array, jax.Array]:
    high = x.astype("bfloat16") if noise is None else compact.to_bfloat16(x, hashed(noise))
    return high, jnp.zeros(x.shape, "int8")


VARIANTS: dict[str, dict[str, Any]] = {
    "wide_moments": {},
    "weights_in_16_bits": {"split": _high_only},
    "to_nearest": {
        "split": lambda x, noise: _split(x, None),
        "encode": lambda x, bound, dtype, noise: _encode(x, bound, dtype, None),
    },
}
"""For each variant, the functions of `numerics.compact` that it replaces."""

if variant := os.environ.get(VARIABLE):
    vars(compact).update(VARIANTS[variant])
    if variant == "wide_moments":
        CODES.clear()
