"""Running a kernel on each device's own shard. XLA cannot see inside one, and would gather."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from fp8train.parallel.layout import Axes, active_layout, constrain


def per_shard(
    function: Callable[..., Any],
    arguments: Sequence[tuple[jax.Array, Axes | jax.P]],
    results: Sequence[tuple[tuple[int, ...], Axes | jax.P]],
) -> Any:
    """Run `function` on each device's shards: a `shard_map` by the active layout's logical axes.

    `function` returns a tuple. In place of its logical axes, an array may have mesh axes.
    """
    layout = active_layout()
    if layout is not None:
        function = jax.shard_map(
            function,
            mesh=layout.mesh,
            in_specs=tuple(spec_of(x.shape, axes) for x, axes in arguments),
            out_specs=tuple(spec_of(shape, axes) for shape, axes in results),
            check_vma=False,
        )
    return function(*(x for x, _ in arguments))


def spec_of(shape: tuple[int, ...], axes: Axes | jax.P) -> jax.P:
    """Return the mesh axes that split each dimension of an array with these logical axes."""
    if isinstance(axes, jax.P):
        return axes
    layout = active_layout()
    return layout.sharding(axes, shape).spec if layout else jax.P(*[None] * len(shape))


def mesh_axes_of(shape: tuple[int, ...], axes: Axes) -> tuple[str, ...]:
    """Return the mesh axes over which an array of this shape and these logical axes is split."""
    return tuple(jax.tree.leaves(tuple(spec_of(shape, axes))))


def device_count(mesh_axes: Sequence[str]) -> int:
    """Return how many devices lie along these axes of the active layout's mesh."""
    layout = active_layout()
    return math.prod(layout.mesh.shape[name] for name in mesh_axes) if layout else 1


def summed(terms: jax.Array, axes: Axes | None) -> jax.Array:
    """Sum the devices' terms, which lie along the first axis, in their own type and into shards."""
    return constrain(lax.reduce_sum(terms, [0]), axes)


def shard_shape(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    """Return the shape of one device's shard of an array with these logical axes."""
    layout = active_layout()
    return layout.sharding(axes, shape).shard_shape(shape) if layout else shape


def vary_alike(*arrays: Any) -> list[Any]:
    """Inside `shard_map`, make all arrays vary over the same axes, as `custom_vjp` requires.

    The cast's transpose is the sum over devices of a shared array's gradient.
    """

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    every = frozenset().union(*map(varying, jax.tree.leaves(arrays)))

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(every - varying(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, list(arrays))
