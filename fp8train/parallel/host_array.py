"""`HostArray`: an array of a run's state that lies in host memory, and not on the devices.

Each piece is an array of its own, and is copied whole: XLA's slices of arguments that lie in host
memory do not compile on every version.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.parallel.placement import shard_bytes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HostArray:
    """An array in equal pieces along one axis."""

    pieces: tuple[Any, ...]
    axis: int = field(metadata={"static": True})

    @classmethod
    def split(cls, x: jax.Array, count: int, axis: int) -> "HostArray":
        return cls(tuple(jnp.split(x, count, axis)), axis)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.pieces[0].shape)
        shape[self.axis] *= len(self.pieces)
        return tuple(shape)

    @property
    def dtype(self) -> Any:
        return self.pieces[0].dtype

    def whole_shape(self) -> jax.ShapeDtypeStruct:
        """Return the shape, type and sharding that the whole array has on the devices."""
        own = self.pieces[0].sharding
        sharding = jax.NamedSharding(own.mesh, own.spec)
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=sharding)

    def fetch(self) -> jax.Array:
        """Copy the whole array to the devices."""
        return jax.jit(_fetch, out_shardings=self.whole_shape().sharding)(self)

    def like(self, x: jax.Array) -> "HostArray":
        """Cut `x` as this array is cut, and send it to the host."""
        cut = jax.jit(self.split, out_shardings=self.whole_shape().sharding, static_argnums=(1, 2))
        pieces = cut(x, len(self.pieces), self.axis)
        return jax.block_until_ready(jax.device_put(pieces, self.pieces[0].sharding))


def on_host(x: Any) -> bool:
    return isinstance(x, HostArray)


def device_bytes(tree: Any) -> int:
    """Return the bytes that one device holds of a tree. A `HostArray` takes none."""
    return shard_bytes([x for x in jax.tree.leaves(tree, is_leaf=on_host) if not on_host(x)])


def _fetch(x: HostArray) -> jax.Array:
    return jnp.concatenate(jax.device_put(x.pieces, jax.memory.Space.Device), x.axis)
