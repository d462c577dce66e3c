"""The named arrays of a checkpoint, and which of a `TrainState`'s arrays each one comes from."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fp8train.config.mesh import Rules
from fp8train.models.stored import Arrays, sharded
from fp8train.parallel.host_array import on_host
from fp8train.parallel.layout import Layout
from fp8train.runs.checkpoint.checksum import checksum
from fp8train.runs.state import Slot, StateSpec, TrainState, slots
from fp8train.scaled.array import is_scaled

Items = dict[str, Arrays]
"""The items "weights" and, where there are any, "optimizer" and "scales"."""

ArrayRecords = dict[str, dict[str, Any]]
"""Each array's shape, type and checksum, by item."""


def stored_slots(spec: StateSpec, state: TrainState | None = None) -> dict[Slot, Any]:
    """Return the arrays of `state` that a checkpoint holds. With no state, return their shapes."""
    every = slots(state or spec.state_shapes, spec.skeleton.parameters)
    if state is None:
        every = {slot: x.whole_shape() if on_host(x) else x for slot, x in every.items()}
    return {slot: x for slot, x in every.items() if slot.item != "counters" and 0 not in x.shape}


def on_the_devices(held: dict[Slot, Any]) -> Iterator[dict[Slot, Any]]:
    """Yield the arrays that lie on the devices, and then fetch each of the host's in turn."""
    yield {slot: x for slot, x in held.items() if not on_host(x)}
    yield from ({slot: x.fetch()} for slot, x in held.items() if on_host(x))


def own_scales(held: dict[Slot, Any]) -> Arrays:
    """Return the scale of each `ScaledArray`, as the item "scales" holds it."""
    return {slot.scale_name: x.scale.astype("float32") for slot, x in held.items() if is_scaled(x)}


def pack(held: dict[Slot, Any]) -> Items:
    """Arrange these arrays as items. Only trace it: they would be a second copy of the state."""
    items: Items = {"scales": own_scales(held)}
    for slot, x in held.items():
        items.setdefault(slot.item, {}).update(slot.stored(x))
    return {name: item for name, item in items.items() if item}


def stored_shapes(spec: StateSpec) -> Items:
    """Return the shape, type and sharding of each stored array."""
    held = stored_slots(spec)
    axes = {(slot.item, part.name): part.axes for slot in held for part in slot.parameter.parts}

    def place(path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return sharded(spec.layout, x, axes.get((path[0].key, path[1].key), ()))

    return jax.tree.map_with_path(place, jax.eval_shape(pack, held))


class Survey:
    """Takes the checksums of items, or of the slots that make them, where they lie."""

    def __init__(self, layout: Layout) -> None:
        self.measure = _measuring(layout.mesh)

    def __call__(self, arrays: dict[Any, Any], shapes: Items) -> tuple[ArrayRecords, bool]:
        """Return the items' records, and whether all weights are finite."""
        sums, finite = jax.device_get(self.measure(arrays))

        def record(x: jax.Array, total: np.ndarray) -> dict[str, Any]:
            return {"shape": list(x.shape), "dtype": x.dtype.name, "checksum": int(total)}

        own = {item: {name: shapes[item][name] for name in some} for item, some in sums.items()}
        return jax.tree.map(record, own, sums), bool(finite)


@functools.cache  # A run surveys as it loads and as it saves, and a sweep makes many runs.
def _measuring(mesh: Mesh) -> Any:
    layout = Layout(mesh, Rules())
    return layout.jit(_measure, "checksums", out_shardings=layout.replicated)


def _measure(arrays: dict[Any, Any]) -> tuple[Items, jax.Array]:
    items = pack(arrays) if isinstance(next(iter(arrays)), Slot) else arrays
    finite = [jnp.isfinite(x).all() for x in items.get("weights", {}).values()]
    return jax.tree.map(checksum, items), jnp.array(finite).all()
