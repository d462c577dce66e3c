"""A matmul and its prologue under one custom derivative, so that a kernel can do the cast."""

import functools
from typing import Any

import jax

from fp8train.precision.matmul import Matmul, Prepared, backward, forward
from fp8train.precision.prologue import Prologue
from fp8train.precision.recipe import Role, ScaleState


def _forward(
    spec: Matmul,
    prologue: Prologue,
    source: tuple[jax.Array, Any],
    weight: jax.Array,
    state: ScaleState,
    probe: jax.Array | None,
    ready: Prepared | None,
) -> tuple[jax.Array, Any]:
    cast = functools.partial(prologue.cast, *source)
    x = spec.by_kernel(cast, prologue.shape(source[0]), Role.INPUT, state)
    if x is None:
        produced = prologue.forward(*source, spec.axes.input or (), spec.interpret)
        x = spec.operand(produced, Role.INPUT, state)
    y, saved = forward(spec, x, ready or spec.operand(weight, Role.WEIGHT, state), state)
    return y, (source, saved)


def _backward(spec: Matmul, prologue: Prologue, kept: Any, g: jax.Array) -> Any:
    (x, gain), saved = kept
    dx, *others = backward(spec, saved, g)
    return prologue.backward(x, gain, dx, spec.axes.input or (), spec.interpret), *others


fused_matmul = jax.custom_vjp(
    lambda spec, *args: _forward(spec.forward_only(), *args)[0], nondiff_argnums=(0, 1)
)
"""`prologue(*source) @ weight`. It takes the arguments of `_forward`."""
fused_matmul.defvjp(_forward, _backward)
