"""Fills a model's frozen arrays a tensor at a time, so that the base is never whole and wide."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import STACK, Arrays, Read
from fp8train.parallel.layout import Layout
from fp8train.precision.frozen import with_gains


def base_shapes(skeleton: Skeleton, layout: Layout) -> dict[str, Any]:
    """The shape, type and sharding of each frozen array."""

    def placed(name: str, x: Any) -> jax.ShapeDtypeStruct:
        axes = skeleton.frozen[name].axes if name in skeleton.frozen else ()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.sharding(axes, x.shape))

    return {name: placed(name, x) for name, x in skeleton.frozen_shapes.items()}


def hold(skeleton: Skeleton, name: str, wide: jax.Array) -> Arrays:
    """One layer of the frozen weight `name` as it is held: wide, or in FP8 with its scales."""
    site, _, kind = name.rpartition(".")
    layer = skeleton.linears[site] if kind == "kernel" else None
    if layer is None or layer.rounding is None:
        return {name: wide.astype(skeleton.frozen_shapes[name].dtype)}
    values, others = layer.rounding.apply(wide, layer.backend.lowering)
    return {name: values} | {f"{site}.rounding.{key}": x for key, x in others.items()}


def load_base(read: Read, skeleton: Skeleton, layout: Layout) -> Arrays:
    """Read each frozen weight into its shards. The tables, which are the largest, come first."""
    found: Arrays = {}
    for name, parameter in sorted(skeleton.frozen.items(), key=lambda x: x[0].startswith(STACK)):
        fill, shapes = filling(skeleton, layout, name)
        held = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), shapes)
        for layer in range(parameter.shape[0]) if name.startswith(STACK) else [None]:
            parts = {part.name: part.place(read, layer, layout) for part in parameter.parts}
            # Unless the host waits, it reads ahead, and holds every tensor that is in flight.
            held = jax.block_until_ready(fill(held, parts, layer))
        found |= held
    return found


def filling(skeleton: Skeleton, layout: Layout, name: str) -> tuple[Any, dict[str, Any]]:
    """The program that puts one layer's parts into a frozen weight's arrays, and their shapes."""
    site, whole = name.removesuffix(".kernel"), skeleton.frozen[name]
    every = base_shapes(skeleton, layout).items()
    shapes = {n: x for n, x in every if n == name or n.startswith(f"{site}.rounding.")}

    def fill(held: Arrays, parts: Arrays, layer: jax.Array | None) -> Arrays:
        if layer is None:
            return hold(skeleton, name, whole.join(parts))
        new = hold(skeleton, name, whole.of_one_layer.join(parts))
        return {own: held[own].at[layer].set(x) for own, x in new.items()}

    shardings = {own: x.sharding for own, x in shapes.items()}
    return layout.jit(fill, out_shardings=shardings, donate_argnums=0, keep_unused=True), shapes


def base_reader(skeleton: Skeleton, layout: Layout) -> Callable[[Arrays], Read]:
    """Makes a `Read` of frozen arrays: the weights as they are held, with any rounding in them."""
    owners = {part.name: name for name, x in skeleton.frozen.items() for part in x.parts}

    @functools.partial(layout.jit, static_argnums=0)
    def wide(part: str, base: Arrays, layer: jax.Array | None) -> jax.Array:
        name = owners[part]
        x, parameter = base[name], skeleton.frozen[name]
        if layer is not None:
            x, parameter = x[layer], parameter.of_one_layer
        site = name.removesuffix(".kernel")
        if (scales := base.get(f"{site}.rounding.scale_inv")) is not None:
            rounding: Any = skeleton.linears[site].rounding
            x = rounding.restored(x, scales[layer])
        if (gains := base.get(f"{site}.rounding.gains")) is not None:
            x = with_gains(x, gains[layer])
        return parameter.split(x)[part]

    return lambda base: lambda name, layer: wide(name, base, layer)
