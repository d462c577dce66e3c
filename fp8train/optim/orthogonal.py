"""Orthogonalizes the matrices of a stacked weight, each on one device."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from fp8train.kernels.lowering import Lowering
from fp8train.models.stored import Parameter
from fp8train.parallel.layout import active_layout
from fp8train.parallel.manual import device_count, per_shard, spec_of

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's quintic. It raises small singular values fast, and leaves them all near 1."""


def newton_schulz(
    x: Float[Array, "matrices rows columns"], steps: int, lowering: Lowering
) -> Float[Array, "matrices rows columns"]:
    """Move each matrix's singular values toward 1, in the type of `x`."""
    if x.shape[1] > x.shape[2]:  # The square matrices then have the shorter side.
        return newton_schulz(x.mT, steps, lowering).mT

    def times(left: jax.Array, right: jax.Array) -> jax.Array:
        precision = "highest" if x.dtype == jnp.float32 else None
        left, right = lowering.operand(left), lowering.operand(right)
        return jnp.matmul(left, right, precision=precision).astype(x.dtype)

    wide, (a, b, c) = x.astype(jnp.float32), COEFFICIENTS
    norm = jnp.sqrt(jnp.square(wide).sum((1, 2), keepdims=True))
    x = (wide / jnp.where(norm > 0, norm, 1)).astype(x.dtype)
    for _ in range(steps):
        gram = times(x, x.mT)
        x = a * x + times(b * gram + c * times(gram, gram), x)
    return x


def orthogonalized(x: jax.Array, parameter: Parameter, steps: int, lowering: Lowering) -> jax.Array:
    """Orthogonalize each stored matrix in some layers of `parameter`, to an RMS near 1.

    The devices trade their shards for whole matrices, and trade the results back. So no device
    repeats another's work, and none holds more than its share.
    """
    layout, first = active_layout(), 1 + parameter.parts[0].by_expert
    spec = spec_of(x.shape, parameter.axes)
    splits = [(dim, axes) for dim, axes in enumerate(tuple(spec)[first:], 1) if axes]
    sizes = layout.mesh.shape if layout else {}
    copies = tuple(n for n in sizes if sizes[n] > 1 and n not in jax.tree.leaves(tuple(spec)))
    devices = device_count([*jax.tree.leaves([axes for _, axes in splits]), *copies])

    def local(shard: jax.Array) -> tuple[jax.Array]:
        count, own = math.prod(shard.shape[:first]), lax.collapse(shard, 0, first)
        own = jnp.pad(own, [(0, -count % devices)] + [(0, 0)] * (own.ndim - 1))
        if copies:
            share = len(own) // device_count(copies)
            own = lax.dynamic_slice_in_dim(own, lax.axis_index(copies) * share, share)
        for dim, axes in splits:
            own = lax.all_to_all(own, axes, 0, dim, tiled=True)
        own = _by_part(own, parameter, steps, lowering)
        for dim, axes in reversed(splits):
            own = lax.all_to_all(own, axes, dim, 0, tiled=True)
        own = lax.all_gather(own, copies, tiled=True) if copies else own
        return (own[:count].reshape(shard.shape),)

    return per_shard(local, [(x, spec)], [(x.shape, spec)])[0]


def _by_part(whole: jax.Array, parameter: Parameter, steps: int, lowering: Lowering) -> jax.Array:
    """Orthogonalize each stored part of `whole`, which has one axis for layers and experts."""
    lead = parameter.parts[0].by_expert
    parts = tuple(x._replace(layers=whole.shape[:1], shape=x.shape[lead:]) for x in parameter.parts)
    parameter = replace(parameter, shape=whole.shape, parts=parts, axis=parameter.axis - lead)
    found: dict[str, Any] = parameter.split(whole)
    for part in parts:
        rows = math.prod(part.shape[: part.inputs or 1])  # A mixer's own matrix need not say.
        matrices = found[part.name].reshape(len(whole), rows, -1)
        unit = newton_schulz(matrices, steps, lowering) * max(matrices.shape[1:]) ** 0.5
        found[part.name] = unit.reshape(found[part.name].shape)
    return parameter.join(found)
