"""The scale of each arithmetic primitive's result. `docs/scalify.md` has them as a table."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.numerics.formats import FP8_TYPES
from fp8train.numerics.quantize import quantize
from fp8train.scaled import exponents
from fp8train.scaled.exponents import Exponent, shift, widen
from fp8train.scaled.interpreter import Op, rule
from fp8train.scaled.value import (
    ScaledValue,
    common_exponent,
    is_float,
    is_narrow,
    map_values,
    measured,
)


def _result(op: Op, wide: jax.Array, exponent: Exponent, *, unsure: bool = False) -> ScaledValue:
    """Cast a result to its type. If that is narrow, the scale of an `unsure` one is measured."""
    if unsure and is_narrow(op.dtype):
        return measured(wide, op.dtype, op.rounding, exponent)
    return ScaledValue(wide.astype(op.dtype), exponent)


# Operations that commute with a positive scale.


@rule(
    "abs neg copy copy_p reshape squeeze expand_dims transpose rev slice dynamic_slice split "
    "unstack broadcast_in_dim tile gather reduce_max reduce_min cummax cummin argmax argmin top_k "
    "reduce_window_max reduce_window_min reduce_precision is_finite stop_gradient name "
    "sharding_constraint layout_constraint reshard"
)
def _same_scale(op: Op, x: ScaledValue, *indices: Any) -> Any:
    fill = op.params.get("fill_value")
    if fill and math.isfinite(fill):
        return NotImplemented
    results = op.bind(x.data, *indices)
    return jax.tree.map(lambda y: replace(x, data=y) if is_float(y) else y, results)


@rule("sort optimization_barrier device_put")
def _each_its_own_scale(op: Op, *operands: Any) -> list[Any]:
    pairs = zip(operands, op.bind(*map_values(lambda x: x.data, operands)), strict=True)
    return [replace(x, data=y) if isinstance(x, ScaledValue) else y for x, y in pairs]


@rule("sign")
def _sign(op: Op, x: ScaledValue) -> ScaledValue:
    return ScaledValue(op.bind(x.data), 0)


@rule("convert_element_type")
def _convert(op: Op, x: Any) -> Any:
    if not isinstance(x, ScaledValue):
        if not jnp.issubdtype(op.dtype, jnp.floating):
            return op.bind(x)
        if jnp.result_type(x) == jnp.bool_:
            return ScaledValue(op.bind(x), 0)
        return measured(jnp.asarray(x).astype(jnp.float32), op.dtype, op.rounding)
    if not jnp.issubdtype(op.dtype, jnp.floating):
        return op.bind(x.unscaled())
    if fmt := FP8_TYPES.get(op.dtype.name):  # Saturates, where a bare cast would give NaN.
        return ScaledValue(quantize(x.data, jnp.float32(1), fmt), x.exponent)
    return replace(x, data=op.bind(x.data))


@rule("bitcast_convert_type nextafter")
def _on_the_bits(op: Op, *operands: ScaledValue) -> Any:
    return op.interpreter.admit(op.bind(*(x.unscaled(widely=False) for x in operands)))


# Operations whose operands must share a scale.


@rule(
    "add add_any sub select_n concatenate stack pad dynamic_update_slice "
    "scatter scatter-add scatter_add scatter-sub scatter-min scatter-max"
)
def _join(op: Op, *operands: Any) -> Any:
    values = [x for x in operands if isinstance(x, ScaledValue)]
    if not values or (op.eqn.primitive.name == "scatter" and op.params["update_jaxpr"]):
        return NotImplemented  # Integers, or `.at[].apply` with a function of its own.
    exponent = common_exponent(values)
    aligned = map_values(lambda x: x.at(exponent).astype(op.dtype), operands)
    return ScaledValue(op.bind(*aligned), exponent, saturating=any(x.saturating for x in values))


@rule("max min clamp rem")
def _pick(op: Op, *operands: ScaledValue) -> ScaledValue:
    # A clip may leave far less than its largest operand. A ReLU keeps its input's scale.
    exponent = common_exponent(operands)
    rivals = sum(not exponents.is_any(x.exponent) for x in operands)
    return _result(op, op.bind(*(x.at(exponent) for x in operands)), exponent, unsure=rivals > 1)


@rule("eq ne lt le gt ge eq_to le_to lt_to")
def _compare(op: Op, a: ScaledValue, b: ScaledValue) -> jax.Array:
    exponent = common_exponent([a, b])
    return op.bind(a.at(exponent), b.at(exponent))


@rule("select_and_scatter_add")
def _max_pool_gradient(op: Op, source: ScaledValue, operand: ScaledValue) -> ScaledValue:
    return ScaledValue(op.bind(source.data, operand.data), source.exponent)


# Products and powers.


@rule("mul div")
def _product(op: Op, a: ScaledValue, b: ScaledValue) -> ScaledValue:
    dividing = op.eqn.primitive.name == "div"
    other = exponents.times(b.exponent, -1) if dividing else b.exponent
    exponent = exponents.total(a.exponent, other)
    wide = widen(a.data) / widen(b.data) if dividing else widen(a.data) * widen(b.data)
    saturating = a.saturating or b.saturating
    result = _result(op, wide, exponent, unsure=saturating)
    return replace(result, squares=a is b, saturating=saturating)


@rule("square integer_pow")
def _power(op: Op, x: ScaledValue) -> ScaledValue:
    power = op.params.get("y", 2)
    exponent = exponents.times(x.exponent, power) if power else 0
    result = _result(op, op.bind(widen(x.data)), exponent, unsure=power not in (0, 1, 2))
    return replace(result, squares=power == 2, saturating=x.saturating)


@rule("sqrt rsqrt")
def _root(op: Op, x: ScaledValue) -> ScaledValue:
    half = x.exponent >> 1
    exponent = half if op.eqn.primitive.name == "sqrt" else exponents.times(half, -1)
    return _result(op, op.bind(shift(x.data, x.exponent & 1)), exponent)


# Sums. N terms of either sign grow as √N.


def _summed(op: Op, wide: jax.Array, exponent: Exponent, growth: float) -> ScaledValue:
    gain = exponents.of_number(max(growth, 1), op.rounding)
    return _result(op, shift(wide, -gain), exponents.total(exponent, gain))


@rule("reduce_sum cumsum reduce_window_sum")
def _sum(op: Op, x: ScaledValue) -> ScaledValue:
    axes = op.params.get("axes", [op.params.get("axis")])
    terms = math.prod(op.params.get("window_dimensions") or [x.data.shape[a] for a in axes])
    return _summed(op, op.bind(widen(x.data)), x.exponent, terms if x.squares else terms**0.5)


@rule("dot_general conv_general_dilated")
def _dot(op: Op, a: Any, b: Any) -> Any:
    if not all(isinstance(x, ScaledValue) for x in (a, b)) or not is_float(op.eqn.outvars[0].aval):
        return NotImplemented
    numbers = op.params["dimension_numbers"]
    if op.eqn.primitive.name == "dot_general":
        terms = math.prod(a.data.shape[axis] for axis in numbers[0][0])
    else:
        terms = b.data.size // max(b.data.shape[numbers.rhs_spec[0]], 1)
    # The operands stay narrow, for the tensor cores. Only float16 needs a wider result.
    wider = {"preferred_element_type": jnp.dtype("float32")} if is_narrow(op.dtype) else {}
    product = op.bind(a.data, b.data, **wider)
    return _summed(op, product, exponents.total(a.exponent, b.exponent), terms**0.5)


# Functions that need the numbers themselves.


@rule("log cos acos erfc")
def _of_unit_size(op: Op, x: ScaledValue) -> ScaledValue:
    return replace(_result(op, op.bind(x.unscaled()), 0), saturating=True)


@rule("sin tanh atan asinh log1p erf")
def _linear_near_zero(op: Op, x: ScaledValue) -> ScaledValue:
    exponent = exponents.largest(exponents.at_most(x.exponent, 0), exponents.LOWEST)
    data = ScaledValue(op.bind(x.unscaled()), 0).at(exponent)
    return replace(_result(op, data, exponent), saturating=True)


@rule(
    "exp exp2 expm1 logistic pow cbrt tan sinh cosh asin acosh atanh atan2 erf_inv lgamma digamma "
    "floor ceil round cumlogsumexp one_minus_square"
)
def _of_any_size(op: Op, *operands: Any) -> ScaledValue:
    numbers = map_values(ScaledValue.unscaled, operands)
    return replace(_result(op, op.bind(*numbers), 0, unsure=True), saturating=True)


@rule("debug_print debug_callback")
def _show(op: Op, *operands: Any) -> Any:
    return op.bind(*map_values(ScaledValue.unscaled, operands))
