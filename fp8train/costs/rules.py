"""The arithmetic of each primitive, from the shapes of its operands and results."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from fp8train.costs import primitives
from fp8train.costs.cost import Cost
from fp8train.costs.graph import Work

Arrays = Sequence[Any]
"""A sequence of arrays, or of anything else with a shape, a size and a type."""

Rule = Callable[[Arrays, Arrays, Mapping[str, Any]], Work]

_RULES: dict[str, Rule] = {}
USER_RULES: dict[str, Callable[..., Cost]] = {}

_THREEFRY_OPERATIONS = 20 * 3 // 2  # 20 rounds of add, rotate and xor give two words


def work_of(name: str, inputs: Arrays, outputs: Arrays, params: Mapping[str, Any]) -> list[Work]:
    if name in USER_RULES:
        return _ask_user(name, inputs, params)
    if name in _RULES:
        return [_RULES[name](inputs, outputs, params)]
    return [] if name in _NO_ARITHMETIC else [Work(uncosted=frozenset([name]))]


def _ask_user(name: str, inputs: Arrays, params: Mapping[str, Any]) -> list[Work]:
    cost = USER_RULES[name](*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs), **params)
    if not isinstance(cost, Cost):
        raise TypeError(f"the rule for {name} returned {cost!r}. Return an fp8train.Cost.")
    matmuls = [Work(flops, dtype, "matmul") for dtype, flops in cost.matmul_flops.items()]
    others = max(cost.flops - sum(cost.matmul_flops.values()), 0)
    return [Work(others, _widest(inputs), hbm_bytes=cost.hbm_bytes or None), *matmuls]


def _rule(names: Iterable[str]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _widest(arrays: Arrays) -> str:
    """Return the name of the widest of the arrays' types. Of equally wide ones, the first."""
    dtypes = [x.dtype for x in arrays if getattr(x, "dtype", None) is not None]
    return max(dtypes, key=lambda dtype: dtype.itemsize).name if dtypes else "float32"


_NO_ARITHMETIC = frozenset().union(
    primitives.CASTS,
    primitives.RENAMES,
    primitives.RESHAPES,
    primitives.MOVES,
    primitives.SOURCES,
    primitives.COLLECTIVES,
    ("dynamic_update_slice", "scatter", "cond", "constraint", "enter", "leave", "barrier"),
)


@_rule(primitives.ARITHMETIC)
def _elementwise(inputs: Arrays, outputs: Arrays, _: Any) -> Work:
    return Work(outputs[0].size, _widest(inputs))


@_rule(primitives.RANDOM)
def _random(_: Arrays, outputs: Arrays, __: Any) -> Work:
    return Work(_THREEFRY_OPERATIONS * sum(x.size for x in outputs), "uint32")


@_rule(primitives.REDUCTIONS | primitives.CUMULATIVE)
def _reduce(inputs: Arrays, outputs: Arrays, _: Any) -> Work:
    return Work(inputs[0].size * len(outputs), _widest(inputs))


@_rule(primitives.SCATTERS - {"scatter"})
def _scatter(inputs: Arrays, _: Arrays, __: Any) -> Work:
    return Work(inputs[2].size, _widest(inputs[2:]))


@_rule(["reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"])
def _pool(inputs: Arrays, outputs: Arrays, params: Mapping[str, Any]) -> Work:
    return Work(outputs[0].size * math.prod(params["window_dimensions"]), _widest(inputs))


@_rule(["select_and_scatter_add"])
def _pool_backward(inputs: Arrays, _: Arrays, params: Mapping[str, Any]) -> Work:
    return Work(inputs[0].size * math.prod(params["window_dimensions"]), _widest(inputs))


@_rule(["sort", "top_k"])
def _sort(inputs: Arrays, _: Arrays, params: Mapping[str, Any]) -> Work:
    length = params["k"] if "k" in params else inputs[0].shape[params["dimension"]]
    return Work(inputs[0].size * math.ceil(math.log2(max(length, 2))), _widest(inputs))


@_rule(["dot_general", "scaled_dot"])
def _dot(inputs: Arrays, outputs: Arrays, params: Mapping[str, Any]) -> Work:
    (contracted, _), _ = params["dimension_numbers"]
    terms = math.prod(inputs[0].shape[axis] for axis in contracted)
    return Work(2 * terms * outputs[0].size, _widest(inputs), "matmul")


@_rule(["ragged_dot_general"])
def _ragged_dot(inputs: Arrays, outputs: Arrays, params: Mapping[str, Any]) -> Work:
    """Count a ragged dot's FLOPs: each element on the left meets one group's columns."""
    numbers = params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    shared = (*contracted, *batch, *numbers.rhs_group_dimensions)
    columns = math.prod(n for axis, n in enumerate(inputs[1].shape) if axis not in shared)
    return Work(2 * inputs[0].size * columns, _widest(inputs[:2]), "matmul")


@_rule([primitives.SCALED_DOT])
def _scaled_dot(inputs: Arrays, outputs: Arrays, _: Any) -> Work:
    return Work(2 * inputs[0].shape[-1] * outputs[0].size, _widest(inputs[:2]), "matmul")


@_rule(["conv_general_dilated"])
def _convolution(inputs: Arrays, outputs: Arrays, params: Mapping[str, Any]) -> Work:
    """Count a convolution's FLOPs.

    Padding counts, as in the usual formula. The zeros that dilate the input do not.
    """
    kernel = inputs[1]
    terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
    flops = 2 * terms * outputs[0].size // math.prod(params["lhs_dilation"])
    return Work(flops, _widest(inputs), "matmul")


def _attention(dots: int, inputs: Arrays, params: Mapping[str, Any]) -> Work:
    """Count the FLOPs of attention with `dots` matmuls. A causal kernel skips the masked half."""
    queries, keys = inputs[:2]
    length = keys.shape[2 if params.get("layout") else 1]
    flops = dots * queries.size * length * (1 if "CAUSAL" in str(params["mask_type"]) else 2)
    return Work(flops, _widest([queries]), "attention")


@_rule(["dot_product_attention_fwd_wrapper", "fp8train_attention"])
def _attention_forward(inputs: Arrays, _: Arrays, params: Mapping[str, Any]) -> Work:
    return _attention(2, inputs, params)


@_rule(["dot_product_attention_bwd_wrapper", "fp8train_attention_backward"])
def _attention_backward(inputs: Arrays, _: Arrays, params: Mapping[str, Any]) -> Work:
    """Count five matmuls: the scores again, and then four gradients."""
    return _attention(5, inputs, params)
