"""Computing on rows that the mesh axis "context" has cut into consecutive parts, one a device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fp8train.parallel.layout import Axes, active_layout, constrain, no_layout
from fp8train.parallel.manual import device_count, per_shard


def context_axes() -> tuple[str, ...]:
    """Return the mesh axes along which the active layout cuts each row. Most meshes have none."""
    layout = active_layout()
    return layout.row_axes if layout else ()


def part_count() -> int:
    """Return into how many parts the active layout cuts each row."""
    return device_count(context_axes())


def in_parts(tree: Any) -> Any:
    """Have each device take its part of some arrays of rows x tokens, which it has made whole."""
    if not context_axes():
        return tree
    return jax.tree.map(
        lambda x: constrain(constrain(x, ("batch", None)), ("batch", "length")), tree
    )


def per_part(
    function: Callable[..., Any],
    arguments: Sequence[tuple[jax.Array, Axes]],
    results: Sequence[tuple[tuple[int, ...], Axes]],
    unit: int = 1,
) -> list[jax.Array]:
    """Run `function` on each device's part of some rows, as `per_shard` does, with no layout.

    Zeros at the rows' end make each part a multiple of `unit` tokens. The results are cut back.
    """
    multiple = unit * part_count()

    def whole(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
        sizes = zip(shape, axes, strict=True)
        return tuple(n + -n % multiple if axis == "length" else n for n, axis in sizes)

    def resized(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        margins = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
        return x if x.shape == shape else lax.pad(x, jnp.zeros((), x.dtype), margins)

    padded = [(resized(x, whole(x.shape, axes)), axes) for x, axes in arguments]
    wanted = [(whole(shape, axes), axes) for shape, axes in results]
    found = per_shard(no_layout()(function), padded, wanted)
    return [resized(x, shape) for x, (shape, _) in zip(found, results, strict=True)]


def delayed(x: jax.Array, axes: Axes, count: int) -> list[jax.Array]:
    """Return the rows `x` delayed by `count` tokens, by one fewer, and so on down to none.

    Zeros come before a row's start. Only the last `count` tokens of each part cross the mesh.
    """
    across = context_axes()

    def local(own: jax.Array) -> tuple[jax.Array, ...]:
        length, kept = own.shape[1], min(count, own.shape[1])
        ends = lax.all_gather(own[:, length - kept :], across, axis=1, tiled=True)
        ends = jnp.pad(ends, [(0, 0), (count, 0), *[(0, 0)] * (own.ndim - 2)])
        earlier = lax.dynamic_slice_in_dim(ends, lax.axis_index(across) * kept, count, axis=1)
        joined = jnp.concatenate([earlier, own], axis=1)
        return tuple(joined[:, first : first + length] for first in range(count))

    return [*per_part(local, [(x, axes)], [(x.shape, axes)] * count), x] if count else [x]
