"""Operations for use inside a scalified function. Outside one, every scale counts as 1."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fp8train.config.parse import convert
from fp8train.numerics.formats import FP8_TYPES
from fp8train.scaled.array import as_scaled, is_scaled
from fp8train.scaled.primitives import data_p, rescale_p, round_p, scale_p
from fp8train.scaled.value import NormKind, is_float

_Change = Callable[[jax.Array], jax.Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _on_forward(change: _Change, x: jax.Array) -> jax.Array:
    return change(x)


# The primal is changed here too: otherwise the change would vanish under `grad`.
_on_forward.defjvp(lambda change, primals, tangents: (_on_forward(change, *primals), tangents[0]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _on_backward(change: _Change, x: jax.Array) -> jax.Array:
    return x


_on_backward.defvjp(lambda change, x: (x, None), lambda change, _, g: (_on_forward(change, g),))


def _rounder(dtype: DTypeLike) -> _Change:
    name = jnp.dtype(dtype).name
    if name in FP8_TYPES:
        return lambda x: round_p.bind(x, fmt=FP8_TYPES[name], holder=x.dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"cannot round to {name}. Use a floating-point type.")
    # XLA may drop a pair of casts as needless; the barrier keeps them.
    return lambda x: jax.lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)


def _rescaler(norm: NormKind) -> _Change:
    return functools.partial(rescale_p.bind, norm=convert(NormKind, norm, "norm"), target=0)


def round_forward(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Round the data of `x` to the values of `dtype`, keeping its type. Gradients pass unchanged.

    E4M3 and E5M2 saturate.

    >>> round_forward(jnp.float32([0.3, 1000.0]), jnp.float8_e4m3fn).tolist()
    [0.3125, 448.0]
    """
    return _on_forward(_rounder(dtype), x)


def round_backward(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Return `x` unchanged, and round the data of its gradient to the values of `dtype`.

    >>> float(jax.grad(lambda x: 0.3 * round_backward(x, jnp.float8_e5m2))(1.0))
    0.3125
    """
    return _on_backward(_rounder(dtype), x)


def rescale_forward(x: jax.Array, norm: NormKind = "l2") -> jax.Array:
    """Return the same values, with a scale from their root mean square ("l2") or their "max"."""
    return _on_forward(_rescaler(norm), x)


def rescale_backward(x: jax.Array, norm: NormKind = "l2") -> jax.Array:
    """Return `x` unchanged, and rescale its gradient as `rescale_forward` would."""
    return _on_backward(_rescaler(norm), x)


def cast_tree(tree: Any, dtype: DTypeLike) -> Any:
    """Cast each floating-point array in `tree`, and the data of each `ScaledArray`."""

    def cast(x: Any) -> Any:
        if is_scaled(x):
            return as_scaled(x, dtype=dtype, scale_dtype=x.scale.dtype)
        return x.astype(dtype) if is_float(x) else x

    return jax.tree.map(cast, tree, is_leaf=is_scaled)


def data_and_scale(x: Any) -> tuple[jax.Array, jax.Array]:
    """Return the data and the scale of `x`, for inspection. No gradient flows through them."""
    if is_scaled(x):
        return x.data, x.scale
    x = jax.lax.stop_gradient(x)
    return data_p.bind(x), scale_p.bind(x)


def print_stats(name: str, x: Any) -> None:
    """Print the mean, deviation and range of the data of `x`, and its scale, also under `jit`."""
    data, scale = data_and_scale(x)
    data = data.astype(jnp.float32)

    def show(mean: float, std: float, low: float, high: float, scale: float) -> None:
        print(
            f"{name}: data mean {mean:.4g}, std {std:.4g}, range {low:.4g} to {high:.4g}; "
            f"scale {scale:.6g}"
        )

    jax.debug.callback(show, data.mean(), data.std(), data.min(), data.max(), jnp.float32(scale))
