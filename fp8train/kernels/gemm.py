"""Makes cuBLASLt's FP8 GEMM apply the operands' scales, which saves a pass over its result."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fp8train.kernels.kernel import Kernel, TrialInputs

ALIGNMENT = 16
"""Each side must be a multiple of this. XLA pads other matrices, or gives them no FP8 GEMM."""


def _scaled_by_gemm(
    a: Array, b: Array, *inverses: Array, dtype: Any, interpret: Any, **dot: Any
) -> Array:
    """Write the dot in the form that XLA rewrites to a GEMM of FP8 values with float32 scales.

    It does so only if the scales are written in the result's type, and then drops that rounding.
    A scale that stayed rounded would bias every output, so `verify` and the check on the card
    both look for one.
    """
    # With no barrier, XLA may move the rounding away from the GEMM, and then keeps it.
    pairs = zip((a, b), map(lax.optimization_barrier, inverses), strict=True)
    left, right = (values.astype(dtype) * inverse.astype(dtype) for values, inverse in pairs)
    return lax.dot_general(left, right, **dot)


def _scaled_afterwards(a: Array, b: Array, *inverses: Array, dtype: Any, **dot: Any) -> Array:
    y = lax.dot_general(a, b, preferred_element_type=dtype, **dot)
    return (y.astype(jnp.float32) * (inverses[0] * inverses[1])).astype(dtype)


def _trial_inputs(_: int, a: Any, b: Any, *__: Any, **options: Any) -> TrialInputs:
    """Choose values whose sums are exact, and the scales that bfloat16 would round the most."""
    left, right = np.random.default_rng(0).integers(-1, 2, (2, 128, 128))
    inverse = np.float32(1 + 2**-8 - 2**-16)
    arrays = (left.astype(a.dtype), right.astype(b.dtype), inverse / 8, inverse / 4)
    return arrays, options | {"dimension_numbers": (((1,), (1,)), ((), ()))}


SCALED = Kernel(
    "scaling in the GEMM", _scaled_by_gemm, _scaled_afterwards, _trial_inputs, 2e-3, local=False
)
