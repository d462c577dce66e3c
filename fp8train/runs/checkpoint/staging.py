"""Copies a state to the host as a checkpoint's items, with little further memory on the devices.

An array that is stored as it lies is only copied. Any other is converted a slab at a time.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, SingleDeviceSharding

from fp8train.parallel.host_array import device_bytes
from fp8train.parallel.placement import HOST, shard_bytes
from fp8train.runs.checkpoint.items import Items, own_scales, stored_shapes, stored_slots
from fp8train.runs.state import Slot, StateSpec
from fp8train.scaled.array import is_scaled

_LARGEST_SLAB = 0.09  # of what a device holds of the state


class Slab(NamedTuple):
    """Which stored array is made, and how many rows of each shard at a time."""

    slot: Slot
    part: str
    sharding: NamedSharding
    rows: int | None  # None makes all at once


class Staging:
    """Copies the states of `spec` to the host."""

    def __init__(self, spec: StateSpec) -> None:
        self.shapes, self.make = stored_shapes(spec), spec.layout.jit(_make, static_argnums=0)
        self._room = _LARGEST_SLAB * device_bytes(spec.state_shapes)
        self.slabs = {slot: list(self._slabs(slot)) for slot in stored_slots(spec)}

    def __call__(self, held: dict[Slot, Any]) -> Items:
        """Copy these arrays to host memory, as items. Once it returns, they may be donated."""
        items: Items = {item: {} for item in self.shapes}
        for name, scale in own_scales(held).items():
            items["scales"][name] = _copied(scale)
        for slot, x in held.items():
            for slab in self.slabs[slot]:
                like = self.shapes[slot.item][slab.part]
                found = self._converted(slab, x, like) if converts(x, like) else _copied(x)
                items[slot.item][slab.part] = found
        return jax.block_until_ready(items)

    def _slabs(self, slot: Slot) -> Iterator[Slab]:
        for part in slot.parameter.parts:
            like: Any = self.shapes[slot.item][part.name]
            count = math.ceil(shard_bytes(like) / self._room)
            rows = max(like.sharding.shard_shape(like.shape)[0] // count, 1) if count > 1 else None
            yield Slab(slot, part.name, like.sharding, rows)

    def _converted(self, slab: Slab, x: Any, like: Any) -> jax.Array:
        local = like.sharding.shard_shape(like.shape)
        if slab.rows is None:  # The next slab is made only once this one is gone.
            return _copied(self.make(slab, x, 0)).block_until_ready()
        sharding = _few_replicas(like.sharding)
        shards = {device: np.empty(local, like.dtype) for device in sharding.addressable_devices}
        for start in (*range(0, local[0] - slab.rows, slab.rows), local[0] - slab.rows):
            for shard in _copied(self.make(slab, x, start)).addressable_shards:
                shards[shard.device][start : start + slab.rows] = shard.data
        return _on_host(shards, like, sharding)


def converts(x: Any, like: Any) -> bool:
    """Return whether the state's `x` differs from the stored array that is `like` this."""
    return is_scaled(x) or (x.shape, x.dtype) != (like.shape, like.dtype)


def _make(slab: Slab, x: Any, start: jax.Array) -> jax.Array:
    whole = slab.slot.stored(x)[slab.part]
    if slab.rows is None:
        return jax.lax.with_sharding_constraint(whole, slab.sharding)
    shards = whole.reshape(-1, slab.sharding.shard_shape(whole.shape)[0], *whole.shape[1:])
    rows = jax.lax.collapse(jax.lax.dynamic_slice_in_dim(shards, start, slab.rows, axis=1), 0, 2)
    return jax.lax.with_sharding_constraint(rows, slab.sharding)


def _copied(x: jax.Array) -> jax.Array:
    shards = {shard.device: shard.data for shard in x.addressable_shards}
    return _on_host(shards, x, _few_replicas(x.sharding))


def _on_host(shards: dict[Any, Any], like: Any, sharding: NamedSharding) -> jax.Array:
    def copy(device: Any) -> jax.Array:
        place = SingleDeviceSharding(device, memory_kind=HOST)
        return jax.device_put(shards[device], place, may_alias=False)

    own = [copy(device) for device in sharding.mesh.local_devices]
    return jax.make_array_from_single_device_arrays(like.shape, sharding, own, dtype=like.dtype)


def _few_replicas(sharding: Any) -> NamedSharding:
    """Move `sharding` to host memory, and onto just enough devices to hold each shard once.

    Orbax refuses an array that lies in only one of several processes, so that gets a second.
    """
    mesh, used = sharding.mesh, jax.tree.leaves(tuple(sharding.spec))

    def replicas(*kept: int) -> np.ndarray:
        own = (
            range(n) if name in used else {k % n for k in kept} for name, n in mesh.shape.items()
        )
        return mesh.devices[np.ix_(*map(sorted, own))]

    devices = replicas(0)
    if mesh.is_multi_process and len({device.process_index for device in devices.flat}) == 1:
        devices = replicas(0, -1)
    fewer = Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)
    return NamedSharding(fewer, sharding.spec, memory_kind=HOST)
