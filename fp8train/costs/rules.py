"""The arithmetic of each primitive, from the shapes of its operands and results."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from fp8train.costs import primitives
from fp8train.costs.cost import Cost
from fp8train.costs.graph import Work

USER_RULES: dict[str, Callable[..., Cost]] = {}

_THREEFRY_OPERATIONS = 20 * 3 // 2  # 20 rounds of add, rotate and xor give two words
_NO_ARITHMETIC = frozenset().union(
    primitives.CASTS,
    primitives.RENAMES,
    primitives.RESHAPES,
    primitives.MOVES,
    primitives.SOURCES,
    primitives.COLLECTIVES,
    ("dynamic_update_slice", "scatter", "cond", "constraint", "enter", "leave", "barrier"),
)
# The backward pass makes the scores again, and then four gradients.
_ATTENTION_MATMULS = {"dot_product_attention_fwd_wrapper": 2, "fp8train_attention": 2}
_ATTENTION_MATMULS |= {"dot_product_attention_bwd_wrapper": 5, "fp8train_attention_backward": 5}


def work_of(
    name: str, inputs: Sequence[Any], outputs: Sequence[Any], params: Mapping[str, Any]
) -> tuple[Work, ...]:
    """Return a primitive's work. Its operands and results need a shape, a size and a type."""
    if name not in USER_RULES:
        return () if name in _NO_ARITHMETIC else (_counted(name, inputs, outputs, params),)
    cost = USER_RULES[name](*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs), **params)
    if not isinstance(cost, Cost):
        raise TypeError(f"the rule for {name} returned {cost!r}. Return an fp8train.Cost.")
    matmuls = [Work(flops, dtype, "matmul") for dtype, flops in cost.matmul_flops.items()]
    others = max(cost.flops - sum(cost.matmul_flops.values()), 0)
    return Work(others, _widest(inputs), hbm_bytes=cost.hbm_bytes or None), *matmuls


def _counted(
    name: str, inputs: Sequence[Any], outputs: Sequence[Any], params: Mapping[str, Any]
) -> Work:
    dtype, numbers = _widest(inputs), params.get("dimension_numbers", ())
    if name in primitives.ARITHMETIC:
        return Work(outputs[0].size, dtype)
    if name in primitives.RANDOM:
        return Work(_THREEFRY_OPERATIONS * sum(x.size for x in outputs), "uint32")
    if name in primitives.REDUCTIONS | primitives.CUMULATIVE:
        return Work(inputs[0].size * len(outputs), dtype)
    if name in primitives.SCATTERS:
        return Work(inputs[2].size, _widest(inputs[2:]))
    if name in ("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"):
        return Work(outputs[0].size * math.prod(params["window_dimensions"]), dtype)
    if name == "select_and_scatter_add":  # max pooling's gradient
        return Work(inputs[0].size * math.prod(params["window_dimensions"]), dtype)
    if name in ("sort", "top_k"):
        length = params["k"] if "k" in params else inputs[0].shape[params["dimension"]]
        return Work(inputs[0].size * math.ceil(math.log2(max(length, 2))), dtype)
    if name in ("dot_general", "scaled_dot"):
        terms = math.prod(inputs[0].shape[axis] for axis in numbers[0][0])
        return Work(2 * terms * outputs[0].size, dtype, "matmul")
    if name == primitives.SCALED_DOT:
        return Work(2 * inputs[0].shape[-1] * outputs[0].size, _widest(inputs[:2]), "matmul")
    if name == "fp8train_microscaled_dot":  # It takes two scales, and then two matrices.
        packed = inputs[2].dtype.name == "uint8"
        terms, dtype = inputs[2].shape[1] * (1 + packed), inputs[2].dtype.name
        return Work(2 * terms * outputs[0].size, "float4_e2m1fn" if packed else dtype, "matmul")
    if name == "ragged_dot_general":  # Each element on the left meets one group's columns.
        numbers = params["ragged_dot_dimension_numbers"]
        (_, contracted), (_, batch) = numbers.dot_dimension_numbers
        shared = (*contracted, *batch, *numbers.rhs_group_dimensions)
        columns = math.prod(n for axis, n in enumerate(inputs[1].shape) if axis not in shared)
        return Work(2 * inputs[0].size * columns, _widest(inputs[:2]), "matmul")
    if name == "conv_general_dilated":  # Padding counts. The zeros that dilate the input do not.
        terms = inputs[1].size // inputs[1].shape[numbers.rhs_spec[0]]
        flops = 2 * terms * outputs[0].size // math.prod(params["lhs_dilation"])
        return Work(flops, dtype, "matmul")
    if matmuls := _ATTENTION_MATMULS.get(name):  # A causal kernel skips the masked half.
        length = inputs[1].shape[2 if params.get("layout") else 1]
        halves = 1 if "CAUSAL" in str(params["mask_type"]) else 2
        matmuls = params.get("matmuls", matmuls)  # A stand-in may state a count of its own.
        return Work(matmuls * inputs[0].size * length * halves, _widest(inputs[:1]), "attention")
    return Work(uncosted=frozenset([name]))


def _widest(arrays: Sequence[Any]) -> str:
    """Return the name of the widest of the arrays' types. Of equally wide ones, the first."""
    dtypes = [x.dtype for x in arrays if getattr(x, "dtype", None) is not None]
    return max(dtypes, key=lambda dtype: dtype.itemsize).name if dtypes else "float32"
