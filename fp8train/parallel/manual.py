"""Running a kernel on each device's own shard. XLA cannot see inside one, and would gather."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from fp8train.parallel.layout import Axes, active_layout


def per_shard(
    function: Callable[..., Any],
    arguments: Sequence[tuple[jax.Array, Axes]],
    results: Sequence[tuple[tuple[int, ...], Axes]],
) -> Any:
    """Run `function` on each device's shards: a `shard_map` by the active layout's logical axes.

    `function` returns a tuple.
    """
    layout = active_layout()
    if layout is not None:
        function = jax.shard_map(
            function,
            mesh=layout.mesh,
            in_specs=tuple(layout.sharding(axes, x.shape).spec for x, axes in arguments),
            out_specs=tuple(layout.sharding(axes, shape).spec for shape, axes in results),
            check_vma=False,
        )
    return function(*(x for x, _ in arguments))


def mesh_axes_of(shape: tuple[int, ...], axes: Axes) -> tuple[str, ...]:
    """Return the mesh axes over which an array of this shape and these logical axes is split."""
    layout = active_layout()
    return tuple(jax.tree.leaves(tuple(layout.sharding(axes, shape).spec))) if layout else ()


def shard_shape(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    """Return the shape of one device's shard of an array with these logical axes."""
    layout = active_layout()
    return layout.sharding(axes, shape).shard_shape(shape) if layout else shape


def vary_alike(*arrays: jax.Array | None) -> list[jax.Array]:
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
