"""Where the supported versions of JAX differ."""

from collections.abc import Mapping
from typing import Any

import jax


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "num_consts" in params:  # before jax 0.11
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def load_tile(ref: Any, layout: Any) -> jax.Array:
    """Inside a Mosaic GPU kernel, all of `ref` in the given register layout."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    index = [()] if jax.__version_info__ < (0, 11) else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)
