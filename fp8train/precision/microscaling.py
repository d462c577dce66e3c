"""The dot that Blackwell's tensor cores run on MXFP8 operands, through cuDNN."""

import functools
import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from fp8train.numerics.blocks import Tiling
from fp8train.parallel.compiler import compiler_options
from fp8train.parallel.devices import compute_capability
from fp8train.precision.operand import Operand

log = logging.getLogger(__name__)

BLOCK = 32
TARGET = "__cudnn$blockScaledDot"


def microscaled_dot(left: Operand, right: Operand, dtype: DTypeLike) -> jax.Array:
    """Over the axes along which their blocks run."""
    (a, a_scales, a_kept), (b, b_scales, b_kept) = _matrices(left), _matrices(right)
    product = jax.nn.scaled_matmul(a, b, a_scales, b_scales, preferred_element_type=dtype)
    return product.reshape(*a_kept, *b_kept)


def _matrices(operand: Operand) -> tuple[jax.Array, jax.Array, tuple[int, ...]]:
    """The values and the E8M0 scales as 1 x kept x contracted, and the kept axes' sizes."""
    assert isinstance(operand.form, Tiling) and operand.scale_inv is not None
    shape, lead = operand.values.shape, operand.form.lead
    rows = math.prod(shape[:lead])
    values = operand.values.reshape(rows, -1)
    scales = operand.scale_inv.reshape(-(-rows // operand.form.height), -1)
    by_rows = operand.form.height == BLOCK
    values, scales = (values.T, scales.T) if by_rows else (values, scales)
    values = jnp.pad(values, ((0, 0), (0, -values.shape[1] % BLOCK)))
    exponents = (lax.bitcast_convert_type(scales, jnp.int32) >> 23).astype(jnp.uint8)
    e8m0 = lax.bitcast_convert_type(exponents, jnp.float8_e8m0fnu)
    return values[None], e8m0[None], shape[lead:] if by_rows else shape[:lead]


@functools.cache
def microscaling_compiles(device: Any) -> bool:
    """Tried, not predicted: without the card or the right cuDNN, XLA widens and says nothing."""
    if compute_capability(device) < (10, 0):
        return False
    placed = jax.NamedSharding(jax.sharding.Mesh([device], "one"), jax.P())
    values = jax.ShapeDtypeStruct((1, 128, 4 * BLOCK), jnp.float8_e4m3fn, sharding=placed)
    scales = jax.ShapeDtypeStruct((1, 128, 4), jnp.float8_e8m0fnu, sharding=placed)
    try:
        trial = jax.jit(jax.nn.scaled_matmul, compiler_options=compiler_options("gpu"))
        return TARGET in (trial.lower(values, values, scales, scales).compile().as_text() or "")
    except (RuntimeError, ValueError, NotImplementedError) as error:
        log.debug(f"MXFP8 dots do not compile: {error}")
        return False
