"""The primitives through which users' code speaks to the interpreter.

Outside `scalify` each acts as on a tensor whose scale is 1.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from fp8train.numerics.formats import Format
from fp8train.numerics.quantize import quantize
from fp8train.scaled import exponents
from fp8train.scaled.interpreter import Op, rule
from fp8train.scaled.value import ScaledValue, rescaled


def _primitive(name: str, plain: Callable[..., Any], result: Callable[..., Any]) -> Primitive:
    """Define a primitive of one operand. Under `vmap` the whole batch shares one scale."""
    primitive = Primitive(f"fp8train_{name}")
    primitive.def_impl(plain)
    primitive.def_abstract_eval(result)
    mlir.register_lowering(primitive, mlir.lower_fun(plain, multiple_results=False))

    def batched(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int | None]:
        y = primitive.bind(*operands, **params)
        return y, axes[0] if y.ndim else None

    batching.primitive_batchers[primitive] = batched
    return primitive


def _round(x: jax.Array, *, fmt: Format, holder: Any) -> jax.Array:
    return quantize(x, jnp.float32(1), fmt, holder)


round_p = _primitive(
    "round",
    _round,
    lambda x, *, fmt, holder: x.update(dtype=jnp.dtype(holder or fmt.dtype), weak_type=False),
)
rescale_p = _primitive("rescale", lambda x, **_: x, lambda x, **_: x)
scale_p = _primitive(
    "scale", lambda x: jnp.ones((), jnp.float32), lambda x: jax.core.ShapedArray((), jnp.float32)
)
shift_p = _primitive("shift", lambda x, **_: x, lambda x, **_: x)
data_p = _primitive("data", lambda x: x, lambda x: x)


@rule("fp8train_round")
def _round_the_data(op: Op, x: ScaledValue) -> ScaledValue:
    return ScaledValue(_round(x.data, **op.params), x.exponent)


@rule("fp8train_rescale")
def _rescale(op: Op, x: ScaledValue) -> ScaledValue:
    if op.params.get("only_gated") and not x.saturating:
        return x
    return rescaled(x, op.params["norm"], op.rounding, op.params["target"])


@rule("fp8train_shift")
def _shift(op: Op, x: ScaledValue) -> ScaledValue:
    """Raise the scale by a fixed power of two, and keep the numbers."""
    data = exponents.shift(x.data, -op.params["bits"]).astype(op.dtype)
    return ScaledValue(data, exponents.total(x.exponent, op.params["bits"]))


@rule("fp8train_scale")
def _scale(op: Op, x: ScaledValue) -> ScaledValue:
    return ScaledValue(jnp.ones((), jnp.float32), exponents.largest(x.exponent, exponents.LOWEST))


@rule("fp8train_data")
def _data(op: Op, x: ScaledValue) -> ScaledValue:
    return replace(x, exponent=0)
