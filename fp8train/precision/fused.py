"""Matmuls under one custom derivative with their neighbours, so that a kernel can do each cast.

A matmul's input is cast by the kernel that produces it. In the backward pass, the gradient of its
result is cast by the kernel of what reads that result. Each function also hands its input on:
the gradient that comes back that way, around a residual branch, is added by the norm's kernel.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fp8train.kernels import rope, swiglu
from fp8train.numerics.blocks import BLOCK
from fp8train.parallel.layout import Axes
from fp8train.precision.casting import BlockCasting, Casting
from fp8train.precision.matmul import Matmul, backward, backward_from, forward
from fp8train.precision.prologue import Norm, Prologue, SwiGLU
from fp8train.precision.recipe import Role, ScaleState
from fp8train.precision.weight import Weight

PrologueInput = tuple[jax.Array, Any]
"""A prologue's input, and its gain if it has one."""


class Held(NamedTuple):
    """The arrays that a `Linear` passes to its matmul."""

    weight: Weight
    state: ScaleState
    probe: jax.Array | None


def _forward(
    spec: Matmul, prologue: Prologue, source: PrologueInput, held: Held
) -> tuple[Any, Any]:
    cast = functools.partial(prologue.cast, *source)
    x = spec.by_kernel(cast, prologue.shape(source[0]), Role.INPUT, held.state)
    if x is None:
        wide = prologue.forward(*source, spec.axes.input or (), spec.backend.kernels)
        x = spec.operand(wide, Role.INPUT, held.state)
    y, saved = forward(spec, x, held.weight, held.state)
    return (y, source[0]), (source, saved)


def _backward(spec: Matmul, prologue: Prologue, kept: Any, g: Any) -> Any:
    return _to_source(spec, prologue, kept[0], backward(spec, kept[1], g[0]), g[1])


def _to_source(
    spec: Matmul, prologue: Prologue, source: PrologueInput, found: Any, around: Any
) -> Any:
    """Turn the matmul's gradients into those of `source` and of the layer's `Held`."""
    dx, *others = found
    axes = spec.axes.input or ()
    return prologue.backward(*source, dx, around, axes, spec.backend.kernels), Held(*others)


def _backward_through(
    spec: Matmul,
    saved: Any,
    shape: tuple[int, ...],
    cast: Callable[[Casting], Any],
    wide: Callable[[], jax.Array],
) -> Any:
    """Return the matmul's gradients, given its result's gradient in two forms.

    The kernel `cast` gives that one quantized, if it can serve. Otherwise `wide` gives it.
    """
    g = spec.by_kernel(cast, shape, Role.GRADIENT, saved.state, only_both_ways=True)
    return backward(spec, saved, wide()) if g is None else backward_from(spec, saved, g)


def _rotated_forward(
    spec: Matmul, norm: Norm, source: PrologueInput, held: Held, cos: jax.Array, sin: jax.Array
) -> tuple[Any, Any]:
    (qkv, x), kept = _forward(spec, norm, source, held)
    q, k, v = qkv[..., :-2, :], qkv[..., -2, :], qkv[..., -1, :]
    return (rope.rotate(q, cos, sin), rope.rotate(k, cos, sin), v, x), (*kept, cos, sin)


def _rotated_backward(spec: Matmul, norm: Norm, kept: Any, g: Any) -> Any:
    (source, saved, *tables), (dq, dk, dv, around) = kept, g
    shape = (*dq.shape[:-2], dq.shape[-2] + 2, dq.shape[-1])

    def cast(casting: Casting) -> Any:
        if isinstance(casting, BlockCasting) and dq.shape[-1] != BLOCK:  # A tile is one head.
            return casting.plain(rope.backward(dq, dk, dv, *tables))
        keys: Axes = casting.axes[:-1]
        rows = (jnp.broadcast_to(x, (len(dq), *x.shape[1:])) for x in tables)
        by_token = [(x, (*keys[:2], None)) for x in rows]
        gradients = (dq, casting.axes), (dk, keys), (dv, keys)
        return casting.run(rope.BACKWARD_CAST, *gradients, *by_token)

    found = _backward_through(spec, saved, shape, cast, lambda: rope.backward(dq, dk, dv, *tables))
    return *_to_source(spec, norm, source, found, around), None, None


def _gated_forward(
    first: Matmul, second: Matmul, norm: Norm, source: PrologueInput, gate_up: Held, down: Held
) -> tuple[Any, Any]:
    with jax.named_scope("gate_up"):
        (halves, x), kept = _forward(first, norm, source, gate_up)
    with jax.named_scope("down"):
        (y, _), (_, saved) = _forward(second, SwiGLU(), (halves, None), down)
    return (y, x), (*kept, halves, saved)


def _gated_backward(first: Matmul, second: Matmul, norm: Norm, kept: Any, g: Any) -> Any:
    (source, saved_first, halves, saved_second), axes = kept, second.axes.input or ()
    with jax.named_scope("down"):
        of_down: Any = backward(second, saved_second, g[0])
        dgated, *down = of_down

    def cast(casting: Casting) -> Any:
        return casting.run(swiglu.BACKWARD_CAST, (halves, casting.axes), (dgated, axes))

    def wide() -> jax.Array:
        return SwiGLU().gradient(halves, dgated, axes, first.backend.kernels)

    with jax.named_scope("gate_up"):
        found = _backward_through(first, saved_first, halves.shape, cast, wide)
        return *_to_source(first, norm, source, found, g[1]), Held(*down)


def _produce(spec: Matmul, prologue: Prologue, source: PrologueInput) -> tuple[Any, Any]:
    wide = prologue.forward(*source, spec.axes.input or (), spec.backend.kernels)
    return (wide, source[0]), source


def _produce_backward(spec: Matmul, prologue: Prologue, source: PrologueInput, g: Any) -> Any:
    return (prologue.backward(*source, g[0], g[1], spec.axes.input or (), spec.backend.kernels),)


def _differentiable(forward: Callable[..., Any], backward: Callable[..., Any], static: int) -> Any:
    """Build a `custom_vjp` from the two passes. The first `static` arguments are not arrays."""

    def alone(*args: Any) -> Any:
        return forward(*(x.forward_only() if isinstance(x, Matmul) else x for x in args))[0]

    function = jax.custom_vjp(alone, nondiff_argnums=tuple(range(static)))
    function.defvjp(forward, backward)
    return function


fused_matmul = _differentiable(_forward, _backward, static=2)
"""Returns `prologue(*source) @ weight`, and the input. It takes the arguments of `_forward`."""

produced = _differentiable(_produce, _produce_backward, static=2)
"""Returns `prologue(*source)` and the input, for a matmul whose adapters read the former too."""

rotated_matmul = _differentiable(_rotated_forward, _rotated_backward, static=2)
"""Applies a norm, the QKV projection and RoPE. Returns queries, keys, values and the input."""

gated_matmuls = _differentiable(_gated_forward, _gated_backward, static=3)
"""Applies a norm and both projections around a SwiGLU. Returns the result and the input."""
