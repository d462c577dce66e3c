"""The named arrays of a checkpoint, and which of a `TrainState`'s arrays each one comes from."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fp8train.config.schema import Rules
from fp8train.models import stored as portable
from fp8train.parallel.layout import Layout
from fp8train.runs.checkpoint.checksum import checksum
from fp8train.runs.state import Arrays, TrainState
from fp8train.scaled.array import as_array, is_scaled

Items = dict[str, Arrays]
"""The items "weights" and, where there are any, "optimizer" and "scales"."""

Records = dict[str, dict[str, Any]]
"""Each array's shape, type and checksum, by item."""

MOMENTS = ("mu", "nu")


class Slot(NamedTuple):
    """A weight, or a moment of one, as the model fuses it."""

    owner: str  # "weights", or one of `MOMENTS`
    name: str

    @property
    def item(self) -> str:
        return "weights" if self.owner == "weights" else "optimizer"

    @property
    def prefix(self) -> str:
        return "" if self.owner == "weights" else f"{self.owner}."

    @property
    def scale_name(self) -> str:
        """In the item "scales", if the recipe holds it as a `ScaledArray`."""
        return f"{self.owner}.{self.name}"

    def stored(self, x: Any) -> Arrays:
        """Its parts, as their float32 values however a recipe holds them."""
        parts = portable.to_portable({self.name: as_array(x, "float32")})
        return {self.prefix + name: part for name, part in parts.items()}


def slots(state: TrainState) -> dict[Slot, Any]:
    owners = {"weights": state.weights} | {m: getattr(state.optimizer, m, {}) for m in MOMENTS}
    return {Slot(owner, name): x for owner, held in owners.items() for name, x in held.items()}


def small_items(state: TrainState) -> Items:
    """All that is stored but the slots."""
    scaled = {slot: x for slot, x in slots(state).items() if is_scaled(x)}
    scales = {slot.scale_name: x.scale.astype("float32") for slot, x in scaled.items()}
    count = {"count": state.optimizer.count} if hasattr(state.optimizer, "mu") else {}
    items = {"optimizer": count, "scales": state.scales | scales}
    return {name: item for name, item in items.items() if item}


def pack(state: TrainState) -> Items:
    """Only for tracing: its results would be a second copy of the state."""
    items = small_items(state)
    for slot, x in slots(state).items():
        items.setdefault(slot.item, {}).update(slot.stored(x))
    return items


def stored_shapes(state: TrainState, layout: Layout) -> Items:
    """Of the items of a state of these shapes, in their shards."""

    def place(path: tuple[Any, ...], x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        item, name = (entry.key for entry in path)
        weight = name.partition(".")[2] if item == "optimizer" else name
        sharding = layout.sharding(portable.AXES.get(weight, ()) if x.ndim else (), x.shape)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, jax.eval_shape(pack, state))


class Survey:
    """Measures items, or those of a `TrainState`, where they lie."""

    def __init__(self, layout: Layout) -> None:
        self.measure = _measuring(layout.mesh)

    def __call__(self, arrays: Items | TrainState, shapes: Items) -> tuple[Records, bool]:
        """The items' records, and whether all weights are finite."""
        sums, finite = jax.device_get(self.measure(arrays))

        def record(x: jax.Array, total: np.ndarray) -> dict[str, Any]:
            return {"shape": list(x.shape), "dtype": x.dtype.name, "checksum": int(total)}

        return jax.tree.map(record, shapes, sums), bool(finite)


@functools.cache  # A run surveys as it loads and as it saves, and a sweep makes many runs.
def _measuring(mesh: Mesh) -> Any:
    layout = Layout(mesh, Rules())
    return layout.jit(_measure, "checksums", out_shardings=layout.replicated)


def _measure(arrays: Items | TrainState) -> tuple[Items, jax.Array]:
    items = pack(arrays) if isinstance(arrays, TrainState) else arrays
    finite = [jnp.isfinite(x).all() for x in items.get("weights", {}).values()]
    return jax.tree.map(checksum, items), jnp.array(finite).all()
