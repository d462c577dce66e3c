"""`scalify`, and the registering of users' rules."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import DTypeLike

from fp8train.scaled import control, exponents, primitives, rules  # noqa: F401 (they register their rules)
from fp8train.scaled.array import ScaledArray, check_settings, from_value, is_scaled, to_value
from fp8train.scaled.exponents import Rounding
from fp8train.scaled.interpreter import RULES, Fallback, Interpreter, Op
from fp8train.scaled.value import ScaledValue, is_float, measured

_ARRAYS = (ScaledArray, jax.Array, np.ndarray, np.generic)


class Scalified:
    """A function under `scalify`."""

    def __init__(self, function: Callable[..., Any], interpreter: Interpreter) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._interpreter = function, interpreter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._interpreter, args, kwargs)

    def fallbacks(self, *args: Any, **kwargs: Any) -> list[Fallback]:
        """List where a call with these arguments would meet a primitive with no rule."""
        interpreter = replace(self._interpreter, strict=False, fallbacks={})
        jax.eval_shape(lambda: self._run(interpreter, args, kwargs))
        return list(interpreter.fallbacks)

    def _run(self, interpreter: Interpreter, args: Any, kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_scaled)
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, _ARRAYS)}

        def on_arrays(*given: jax.Array) -> Any:
            merged = dict(enumerate(leaves)) | dict(zip(arrays, given, strict=True))
            args, kwargs = jax.tree.unflatten(structure, merged.values())
            results = self._function(*args, **kwargs)
            return jax.tree.map(_product, results, is_leaf=is_scaled)

        inputs = [x if is_scaled(x) else jnp.asarray(x) for x in arrays.values()]
        program, shapes = jax.make_jaxpr(on_arrays, return_shape=True)(*map(_data, inputs))
        scaled = any(map(is_scaled, inputs))
        results = _differentiable(interpreter, program, scaled)(list(program.consts), inputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


def scalify(
    function: Callable[..., Any],
    *,
    rounding: Rounding = "down",
    scale_dtype: DTypeLike = "float32",
    strict: bool = False,
) -> Scalified:
    """Run `function` with each floating-point tensor carried as data times a scale.

    `function` is written for plain arrays, and sees each `ScaledArray` as one of its data's type.
    If any argument is scaled, every floating-point result is. Other leaves than arrays are static.

    Args:
        rounding: how a scale becomes a power of two: "down", "nearest" or "up".
        scale_dtype: the type of the results' scales: float32, bfloat16 or float8_e8m0fnu.
        strict: whether a primitive with no rule is an error. Otherwise it computes on unscaled
            values in a wide type, and `.fallbacks(*args)` lists where.

    >>> x = ScaledArray(jnp.float16([1.0, 3.0]), 2.0**-20)
    >>> y = scalify(lambda x: x * x)(x)  # In plain float16 this is all zeros.
    >>> y.data.tolist(), float(y.scale) == 2.0**-40
    ([1.0, 9.0], True)
    """
    check_settings(rounding, scale_dtype)
    return Scalified(function, Interpreter(rounding, scale_dtype, strict))


def register_scalify_rule(primitive: str | core.Primitive, function: Callable[..., Any]) -> None:
    """Give `primitive` a rule, or replace the one that it has.

    `function(*operands, **params)` gets the floating-point operands as `ScaledArray`s, and returns
    a `ScaledArray` or a plain array, or a sequence of them if the primitive has several results.
    """

    def adapted(op: Op, *operands: Any) -> Any:
        results = function(*(_leave(x, op.interpreter.scale_dtype) for x in operands), **op.params)
        return jax.tree.map(lambda x: _enter(x, op.interpreter), results, is_leaf=is_scaled)

    RULES[primitive if isinstance(primitive, str) else primitive.name] = adapted


def _differentiable(interpreter: Interpreter, program: Any, scaled: bool) -> Callable[..., Any]:
    """Make `program` run on scaled values. Under an outer `grad`, its backward pass does too.

    Differentiating the interpreter's own arithmetic would ignore custom derivatives.
    """

    def plain(consts: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(program.jaxpr, consts, *inputs)

    def interpret(function: Callable[..., Any], *trees: Any) -> Any:
        data = jax.tree.map(_data, trees, is_leaf=_is_leaf)
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*data)
        leaves = jax.tree.leaves(trees, is_leaf=_is_leaf)
        results = interpreter.run(traced, [_enter(x, interpreter) for x in leaves])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    @jax.custom_vjp
    def run(consts: list[Any], inputs: list[Any]) -> list[Any]:
        results = interpret(plain, consts, inputs)
        return [_leave(x, interpreter.scale_dtype if scaled else None) for x in results]

    def forward(consts: list[Any], inputs: list[Any]) -> tuple[list[Any], Any]:
        results = run(consts, inputs)
        return results, (consts, inputs, [x.scale if is_scaled(x) else None for x in results])

    def backward(saved: Any, cotangents: list[Any]) -> tuple[list[Any], list[Any]]:
        consts, inputs, scales = saved

        def incoming(g: Any, scale: jax.Array | None) -> Any:
            # A result's data are its value over its scale, and its scale is a constant.
            if scale is None:
                return g if is_float(g) else None
            return measured(g.data, g.dtype, interpreter.rounding, -exponents.of_array(scale))

        def pullback(consts: Any, inputs: Any, gs: list[Any]) -> Any:
            def floats(*args: Any) -> list[Any]:
                return [y if is_float(y) else None for y in plain(*args)]

            grads = jax.vjp(floats, consts, inputs)[1](gs)
            return jax.tree.map(lambda g: g if is_float(g) else None, grads)

        def outgoing(x: Any, g: ScaledValue | None) -> Any:
            if g is None or not is_scaled(x):
                return _leave(g, None)
            data = ScaledValue(g.data, g.exponent + exponents.of_array(x.scale)).unscaled()
            return ScaledArray.tree_unflatten(None, (data.astype(x.dtype), jnp.zeros_like(x.scale)))

        grads = interpret(pullback, consts, inputs, list(map(incoming, cotangents, scales)))
        return list(map(outgoing, consts, grads[0])), list(map(outgoing, inputs, grads[1]))

    run.defvjp(forward, backward)
    return run


def _is_leaf(x: Any) -> bool:
    return isinstance(x, ScaledArray | ScaledValue)


def _data(x: Any) -> Any:
    return x.data if _is_leaf(x) else x


def _product(x: Any) -> Any:
    """Multiply out a `ScaledArray` that the function made itself, into one traced tensor."""
    if not is_scaled(x):
        return x
    return (x.data.astype(jnp.float32) * jnp.float32(x.scale)).astype(x.dtype)


def _enter(x: Any, interpreter: Interpreter) -> Any:
    if isinstance(x, ScaledValue):
        return x
    return to_value(x) if is_scaled(x) else interpreter.admit(x)


def _leave(x: Any, scale_dtype: DTypeLike | None) -> Any:
    """Convert a scaled value to a `ScaledArray`; or, with no `scale_dtype`, to a plain array."""
    if not isinstance(x, ScaledValue):
        return x
    return x.unscaled(widely=False) if scale_dtype is None else from_value(x, scale_dtype)
