"""One dot on two operands, in the form that suits their scales and the device."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from fp8train.kernels import gemm
from fp8train.kernels.lowering import Lowering
from fp8train.parallel.layout import Axes, constrain
from fp8train.precision.backend import Backend
from fp8train.precision.operand import Operand, Transposed

Side = tuple[Operand, range]
"""An operand, and the axes of it that a dot contracts."""


def over_columns(operand: Operand, lead: int) -> Side:
    """Contract all of an operand's axes but the first `lead`."""
    return operand.over_columns(), range(lead, operand.values.ndim)


def over_rows(operand: Operand, lead: int) -> Side:
    """Contract an operand's first `lead` axes, which come last in a transposed copy."""
    operand, rank = operand.over_rows(), operand.values.ndim
    first = rank - lead if isinstance(operand.form, Transposed) else 0
    return operand, range(first, first + lead)


def dot(
    backend: Backend,
    left: Side,
    right: Side,
    dtype: DTypeLike,
    axes: Axes | None,
    *,
    fast: bool,
    batched: bool = False,
) -> jax.Array:
    """Multiply two operands as they are stored, and apply their `scale_inv`s to the product.

    The scaling is done by the GEMM or afterwards: XLA runs both in FP8.

    `fast` allows the tensor cores' lossy accumulation, which only the forward pass bears.
    If `batched`, the operands share their first axis.
    """
    lowering, kernels = backend.lowering, backend.kernels
    (a, a_contracted), (b, b_contracted) = _untiled(*left, lowering), _untiled(*right, lowering)
    # On float32 operands DEFAULT would be TF32.
    careful = a.values.dtype == jnp.float32 or (a.values.dtype.itemsize == 1 and not fast)
    shared = (0,) * batched
    options: dict[str, Any] = {
        "dimension_numbers": ((tuple(a_contracted), tuple(b_contracted)), (shared, shared)),
        "precision": lax.Precision.HIGHEST if careful else lax.Precision.DEFAULT,
    }
    sides = ((a, a_contracted), (b, b_contracted))
    if kernels.fused and kernels.on_gpu and all(_suits_gemm(*side) for side in sides):
        arrays = (a.values, b.values, a.scale_inv, b.scale_inv)
        return constrain(kernels.run(gemm.SCALED, *arrays, dtype=jnp.dtype(dtype), **options), axes)
    values = (lowering.operand(a.values), lowering.operand(b.values))
    y = lax.dot_general(*values, preferred_element_type=lowering.result(dtype), **options)
    y = constrain(y.astype(dtype), axes)
    inverses = [operand.scale_inv for operand in (a, b) if operand.scale_inv is not None]
    # The left one may have a scale for each of its rows.
    inverses = [jnp.expand_dims(x, range(x.ndim, y.ndim)) if jnp.ndim(x) else x for x in inverses]
    return (y.astype(jnp.float32) * math.prod(inverses)).astype(dtype) if inverses else y


def _suits_gemm(operand: Operand, contracted: range) -> bool:
    """Return whether it is a float8 matrix with one scale, of a size that cuBLASLt takes."""
    depth = math.prod(operand.values.shape[axis] for axis in contracted)
    aligned = depth % gemm.ALIGNMENT == operand.values.size // depth % gemm.ALIGNMENT == 0
    return operand.values.dtype.itemsize == 1 and operand.scale_inv is not None and aligned


def _untiled(operand: Operand, contracted: range, lowering: Lowering) -> Side:
    """Dequantize an operand that has a scale for each tile.

    Scales that vary along the contracted axis cannot wait, so the dot runs wide.
    """
    if not operand.tiling:
        return operand, contracted
    contracted = range(len(contracted)) if isinstance(operand.form, Transposed) else contracted
    return operand.untiled(lowering.value or jnp.bfloat16), contracted
