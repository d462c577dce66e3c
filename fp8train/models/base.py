"""Fills a model's frozen arrays a tensor at a time, so that the base is never whole and wide."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import STACK, Arrays, Parameter, Read
from fp8train.parallel.layout import Layout
from fp8train.precision.operand import Operand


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
    """Read each frozen weight into its shards."""
    found: Arrays = {}
    for name in skeleton.frozen:
        found |= _load(read, skeleton, layout, name)
    return found


def _load(read: Read, skeleton: Skeleton, layout: Layout, name: str) -> Arrays:
    whole, stacked = skeleton.frozen[name], name.startswith(STACK)
    parameter: Parameter = whole.of_one_layer if stacked else whole
    shapes = base_shapes(skeleton, layout)
    names = jax.eval_shape(
        functools.partial(hold, skeleton, name), jax.ShapeDtypeStruct(parameter.shape, "f4")
    )
    shardings = {own: shapes[own].sharding for own in names}

    def parts(layer: int | None) -> Arrays:
        return {part.name: part.place(read, layer, layout) for part in parameter.parts}

    def held(stored: Arrays) -> Arrays:
        return hold(skeleton, name, parameter.join(stored))

    def fill(stacks: Arrays, stored: Arrays, layer: jax.Array) -> Arrays:
        return {own: stacks[own].at[layer].set(x) for own, x in held(stored).items()}

    if not stacked:
        return jax.block_until_ready(layout.jit(held, out_shardings=shardings)(parts(None)))
    stacks = {n: jnp.zeros(shapes[n].shape, shapes[n].dtype, device=shardings[n]) for n in names}
    filling = layout.jit(fill, out_shardings=shardings, donate_argnums=0)
    for layer in range(whole.shape[0]):
        # Unless the host waits, it reads ahead, and holds every tensor that is in flight.
        stacks = jax.block_until_ready(filling(stacks, parts(layer), layer))
    return stacks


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
            x = Operand(x, scales[layer], rounding.form).restored()
        return parameter.split(x)[part]

    return lambda base: lambda name, layer: wide(name, base, layer)
