"""The dot that Blackwell's tensor cores run on MXFP8 and NVFP4 operands, through cuDNN."""

import functools
import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from fp8train.numerics.blocks import Tiling
from fp8train.numerics.formats import E2M1, E4M3, Format
from fp8train.parallel.compiler import compiler_options
from fp8train.parallel.devices import compute_capability
from fp8train.precision.dot import Side
from fp8train.precision.recipe import Recipe, Role

log = logging.getLogger(__name__)

BLOCK = 32
TARGET = "__cudnn$blockScaledDot"


_KINDS = {E4M3: (BLOCK, jnp.float8_e8m0fnu), E2M1: (16, E4M3.dtype)}  # the block, the scales' type


def microscaled_dot(left: Side, right: Side, fmt: Format, dtype: DTypeLike) -> jax.Array:
    """Multiply two operands in `fmt`, whose blocks run along the contracted axes."""
    (a, a_scales, a_kept), (b, b_scales, b_kept) = _matrices(left, fmt), _matrices(right, fmt)
    product = jax.nn.scaled_matmul(a, b, a_scales, b_scales, preferred_element_type=dtype)
    if overall := [x.overall for x, _ in (left, right) if x.overall is not None]:
        product = (product.astype(jnp.float32) * math.prod(overall)).astype(dtype)
    return product.reshape(*a_kept, *b_kept)


def _matrices(side: Side, fmt: Format) -> tuple[jax.Array, jax.Array, tuple[int, ...]]:
    """Return the values and the scales as 1 x kept x contracted, and the kept axes' sizes."""
    (operand, contracted), (block, kind) = side, _KINDS[fmt]
    assert isinstance(operand.form, Tiling) and operand.scale_inv is not None
    shape, lead = operand.values.shape, operand.form.lead
    rows, by_rows = math.prod(shape[:lead]), contracted.start == 0
    values = operand.values.reshape(rows, -1)
    scales = operand.scale_inv.reshape(-(-rows // operand.form.height), -1)
    values, scales = (values.T, scales.T) if by_rows else (values, scales)
    if operand.form.height == operand.form.width:  # The GEMM has a scale for each row.
        scales = jnp.repeat(scales, block, axis=0)[: len(values)]
    values = jnp.pad(values, ((0, 0), (0, -values.shape[1] % block))).astype(fmt.dtype)
    if fmt is E4M3:
        exponents = (lax.bitcast_convert_type(scales, jnp.int32) >> 23).astype(jnp.uint8)
        scales = lax.bitcast_convert_type(exponents, kind)
    return values[None], scales.astype(kind)[None], shape[lead:] if by_rows else shape[:lead]


def native_formats(recipe: Recipe, device: Any) -> tuple[Format, ...]:
    """Return the recipe's formats for which this device has block-scaled GEMMs."""
    return tuple(fmt for fmt in microscaled_formats(recipe) if microscaling_compiles(device, fmt))


def microscaled_formats(recipe: Recipe) -> tuple[Format, ...]:
    """Return the formats in which the recipe and its rules want block-scaled GEMMs."""
    return tuple({own.format(Role.INPUT): None for own in recipe.with_rules if own.microscaled})


@functools.cache
def microscaling_compiles(device: Any, fmt: Format) -> bool:
    """Compile one such GEMM to see. Without the card or the right cuDNN, XLA widens in silence."""
    if compute_capability(device) < (10, 0):
        return False
    placed = jax.NamedSharding(jax.sharding.Mesh([device], "one"), jax.P())
    values = jax.ShapeDtypeStruct((1, 128, 4 * _KINDS[fmt][0]), fmt.dtype, sharding=placed)
    scales = jax.ShapeDtypeStruct((1, 128, 4), _KINDS[fmt][1], sharding=placed)
    try:
        trial = jax.jit(jax.nn.scaled_matmul, compiler_options=compiler_options("gpu"))
        return TARGET in (trial.lower(values, values, scales, scales).compile().as_text() or "")
    except (RuntimeError, ValueError, NotImplementedError) as error:
        log.debug(f"Block-scaled dots do not compile: {error}")
        return False
