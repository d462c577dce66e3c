"""Has an FP8 GEMM apply its operands' scales, so that no pass over its result is needed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fp8train.kernels.kernel import Kernel, Sample

ALIGNMENT = 16
"""Of each side of a matrix. XLA pads others, or finds them too small for a GEMM."""


def _scaled_by_gemm(
    a: jax.Array, b: jax.Array, *inverses: jax.Array, dtype: Any, interpret: Any, **dot: Any
) -> jax.Array:
    """XLA takes this form apart: cuBLASLt gets the FP8 values, and each scale in float32.

    It does so only if the scales are written in the result's type, and then drops that rounding.
    A scale that stayed rounded would bias every output, so `verify` and the check on the card
    both look for one.
    """
    # With no barrier, XLA may move the rounding away from the GEMM, and then keeps it.
    pairs = zip((a, b), map(lax.optimization_barrier, inverses), strict=True)
    left, right = (values.astype(dtype) * inverse.astype(dtype) for values, inverse in pairs)
    return lax.dot_general(left, right, **dot)


def _scaled_afterwards(
    a: jax.Array, b: jax.Array, *inverses: jax.Array, dtype: Any, **dot: Any
) -> jax.Array:
    y = lax.dot_general(a, b, preferred_element_type=dtype, **dot)
    return (y.astype(jnp.float32) * (inverses[0] * inverses[1])).astype(dtype)


def _sample(_: int, a: Any, b: Any, *__: Any, **options: Any) -> Sample:
    """Products whose sums are exact, under scales that bfloat16 would round by the most."""
    left, right = np.random.default_rng(0).integers(-1, 2, (2, 128, 128))
    inverse = np.float32(1 + 2**-8 - 2**-16)
    arrays = (left.astype(a.dtype), right.astype(b.dtype), inverse / 8, inverse / 4)
    return arrays, options | {"dimension_numbers": (((1,), (1,)), ((), ()))}


SCALED = Kernel(
    "scaling in the GEMM", _scaled_by_gemm, _scaled_afterwards, _sample, 2e-3, local=False
)
