"""Compares a kernel's results with its reference's, on the device that holds them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.kernels.kernel import Kernel


def difference(kernel: Kernel, got: Any, want: Any) -> str | None:
    """Describe how a kernel's results differ from its reference's, or return None if they agree."""
    ours, theirs = ([(x.shape, x.dtype) for x in jax.tree.leaves(xs)] for xs in (got, want))
    if ours != theirs:
        return "its results have other shapes or types than its reference's"
    for error, size, outliers, _ in jax.device_get(_distances(kernel.compared, got, want)):
        if not error <= kernel.tolerance * size:
            return f"it is {error / (size or 1):.1%} from its reference"
        if outliers:
            return f"{outliers:,} of its results are far from its reference's"
    return None


def hides_nan(kernel: Kernel, got: Any, want: Any) -> bool:
    """Return whether one of a kernel's results is all finite, where the reference's is not."""
    return any(hidden for *_, hidden in jax.device_get(_distances(kernel.compared, got, want)))


@functools.partial(jax.jit, static_argnums=0)
def _distances(compared: Callable[[Any], Any], *results: Any) -> list[tuple[jax.Array, ...]]:
    sides = (jax.tree.leaves(compared(x)) for x in results)
    return [_distance(*(x.astype(jnp.float32) for x in pair)) for pair in zip(*sides, strict=True)]


def _distance(a: jax.Array, b: jax.Array) -> tuple[jax.Array, ...]:
    """Return the RMS of the error and of `b`, the outliers' count, and whether only `a` is finite.

    The outliers' bound is wide. Rounding may tip an element into the next FP8 value, up to a
    quarter away, and where large terms cancel, as in attention, only their rounding error is left.
    """
    error, size = jnp.abs(a - b), jnp.sqrt(jnp.mean(b * b))
    outliers = error > 0.3 * jnp.abs(b) + jnp.maximum(size / 2, jnp.abs(b).max() / 50)
    hidden = jnp.isfinite(a).all() & ~jnp.isfinite(b).all()
    return jnp.sqrt(jnp.mean(error * error)), size, outliers.sum(), hidden
