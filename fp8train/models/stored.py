"""How parameters are stored. A fused one is stored as its parts, so that no fusion shows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp

from fp8train.parallel.layout import Axes, Layout, OfGroups
from fp8train.parallel.placement import put

Arrays = dict[str, jax.Array]
Read = Callable[[str, int | None], Any]
"""Reads a stored weight by its name; or, for a stacked one, one layer of it."""

ParameterRole = Literal["matrix", "table", "gain", "bias", "router", "adapter"]
"""What a parameter is for. Optimizers and adapters go by it, and never by a name."""
ROLES = get_args(ParameterRole)

STACK = "layers."
"""Starts the name of each array that has a leading axis for the layers that have it."""


class Stored(NamedTuple):
    """A parameter's `stored` metadata. Without it, a parameter is stored as it is, by its path."""

    parts: tuple[tuple[str, int], ...] = ()  # each one's name beside its `Linear`, and its size
    axis: int | None = None  # along which they lie, from the end. It joins the axis before it.
    inputs: int = 0  # of a projection: how many of a part's axes meet the input
    depth: int = 1  # how far below its `Linear` the parameter lies
    by_expert: bool = False  # whether a layer of it has a leading axis of experts


class Part(NamedTuple):
    """One stored array."""

    name: str
    shape: tuple[int, ...]  # of one layer
    axes: Axes
    layers: tuple[int, ...]  # their count, if it is stacked
    inputs: int = 0
    by_expert: bool = False
    role: ParameterRole | None = None

    @property
    def indices(self) -> Sequence[int | None]:
        """The second argument of each `Read` that it takes to read all of it."""
        return range(*self.layers) if self.layers else [None]

    def abstract(self, dtype: Any, layout: Layout) -> jax.ShapeDtypeStruct:
        """Return the whole array's shape, type and sharding."""
        return sharded(layout, jax.ShapeDtypeStruct(self.layers + self.shape, dtype), self.axes)

    def place(self, read: Read, layer: int | None, layout: Layout) -> jax.Array:
        """Read the array, or one layer of it, into its shards."""
        tensor, sharding = read(self.name, layer), layout.sharding(self.axes, self.shape)
        return (jax.device_put if isinstance(tensor, jax.Array) else put)(tensor, sharding)


@dataclass(frozen=True)
class Parameter:
    """One of a model's arrays, and the parts as which it is stored."""

    shape: tuple[int, ...]
    axes: Axes
    parts: tuple[Part, ...]
    axis: int  # along which several parts lie
    sizes: tuple[int, ...]  # each one's, along it
    role: ParameterRole | None = None  # None for an array that is no weight

    @classmethod
    def of(
        cls,
        name: str,
        shape: tuple[int, ...],
        axes: Axes = (),
        stored: Stored | None = None,
        role: ParameterRole | None = None,
    ) -> "Parameter":
        """Describe the array at the path `name`, from what it has declared."""
        stacked, stored = int(name.startswith(STACK)), stored or Stored()
        axis, owner = stored.axis, name.rsplit(".", 1 + stored.depth)[0]

        def part(own: str, size: int) -> Part:
            sizes, kept = list(shape[stacked:]), list(axes)
            if axis is not None:
                sizes[max(len(sizes) + axis - 1, 0)] *= size
                del sizes[axis], kept[axis : axis + 1 or None]
            declared = stored.inputs, stored.by_expert, role
            return Part(own, tuple(sizes), tuple(kept), shape[:stacked], *declared)

        parts = tuple(part(f"{owner}.{own}", size) for own, size in stored.parts)
        sizes = tuple(size for _, size in stored.parts)
        whole = part(name.removesuffix(".kernel") if stored.inputs else name, 1)
        return cls(shape, axes, parts or (whole,), len(shape) + (axis or 0), sizes, role)

    def renamed(self, before: str, after: str) -> "Parameter":
        """Describe an array that is shaped like this one, such as an Adam moment."""
        parts = tuple(part._replace(name=before + part.name + after) for part in self.parts)
        return replace(self, parts=parts)

    @property
    def plain_axes(self) -> dict[int, int]:
        """The axes of one layer that each stored part has as they are, with their places there."""
        stacked, rank = len(self.parts[0].layers), len(self.shape)
        joins = self.axis < rank and max(self.sizes, default=1) > 1
        mixed = (self.axis, self.axis - 1) if joins else (self.axis,)
        return {n: n - stacked - (n > self.axis) for n in range(stacked, rank) if n not in mixed}

    def coarser(self, axis: int, factor: int) -> "Parameter":
        """Describe an array with one element for each `factor` of these, along a plain axis."""

        def less(of: Any, at: int) -> Any:
            shape, axes = list(of.shape), [*[None] * (len(of.shape) - len(of.axes)), *of.axes]
            shape[at], axes[at] = shape[at] // factor, axes[at] and OfGroups(axes[at])
            return {"shape": tuple(shape), "axes": tuple(axes[len(shape) - len(of.axes) :])}

        parts = tuple(x._replace(**less(x, self.plain_axes[axis])) for x in self.parts)
        return replace(self, parts=parts, **less(self, axis))

    @property
    def of_one_layer(self) -> "Parameter":
        """The description of one layer of a stacked array."""
        parts = tuple(part._replace(layers=()) for part in self.parts)
        return replace(self, shape=self.shape[1:], parts=parts, axis=self.axis - 1)

    def split(self, x: jax.Array) -> Arrays:
        """Split `x` into its stored parts, by name."""
        pieces = jax.lax.split(x, self.sizes, self.axis) if len(self.parts) > 1 else [x]
        return {
            part.name: piece.reshape(part.layers + part.shape)
            for part, piece in zip(self.parts, pieces, strict=True)
        }

    def join(self, stored: Mapping[str, jax.Array]) -> jax.Array:
        """Join the stored parts into the array."""
        pieces = [stored[part.name] for part in self.parts]
        if len(pieces) == 1:
            return pieces[0].reshape(self.shape)
        shape = (*self.shape[: self.axis], -1, *self.shape[self.axis + 1 :])
        return jnp.concatenate([piece.reshape(shape) for piece in pieces], self.axis)


def sharded(layout: Layout, x: Any, axes: Axes) -> jax.ShapeDtypeStruct:
    """Return the shape and the type of `x`, with the sharding of these logical axes."""
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.sharding(axes, x.shape))


def reader(stored: Arrays, others: Read | None = None) -> Read:
    """Return a `Read` of arrays that are at hand. `others` reads any that they lack."""

    def read(name: str, layer: int | None) -> Any:
        if others and name not in stored:
            return others(name, layer)
        return stored[name] if layer is None else stored[name][layer]

    return read


def stack(read: Read, parts: Iterable[Part], layout: Layout) -> Arrays:
    """Read these parts into their shards, as float32. The host holds one tensor at a time."""

    def fill(whole: jax.Array, tensor: jax.Array, index: Any) -> jax.Array:
        return whole.at[index].set(tensor.astype(whole.dtype))

    def one(part: Part) -> jax.Array:
        if not part.layers:
            return part.place(read, None, layout).astype(jnp.float32)
        like = part.abstract(jnp.float32, layout)
        whole = jnp.zeros(like.shape, like.dtype, device=like.sharding)
        filling = layout.jit(fill, out_shardings=like.sharding, donate_argnums=0)
        for layer in range(len(whole)):
            # Unless the host waits, it reads ahead, and holds every tensor that is in flight.
            whole = filling(whole, part.place(read, layer, layout), layer).block_until_ready()
        return whole

    return {part.name: one(part) for part in parts}
