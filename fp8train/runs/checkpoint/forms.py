"""Reads a checkpoint whose state has the other form: compact for a full run, or the reverse."""

from typing import Any

import jax
import jax.numpy as jnp

from fp8train.numerics.compact import joined, split
from fp8train.optim.compact_state import Moment, axis_between
from fp8train.optim.updaters import updater_for
from fp8train.runs.checkpoint.assembly import ReadItems
from fp8train.runs.checkpoint.items import Items, stored_shapes
from fp8train.runs.state import StateSpec

_MOMENTS, _LOW = "moments.", "low."


class Conversion:
    """A `ReadItems` that makes a state's arrays, `ours`, of those that `read` has, `theirs`.

    It goes through float32 one array at a time, so the full form never has to fit.
    """

    def __init__(self, read: ReadItems, theirs: Items, ours: Items) -> None:
        self._read, self._theirs, self._ours = read, theirs, ours

    def __call__(self, shapes: Items) -> Items:
        return {
            item: self._read({item: some})[item]
            if item == "scales"
            else {name: self._made(item, name, like) for name, like in some.items()}
            for item, some in shapes.items()
        }

    def _made(self, item: str, name: str, like: Any) -> jax.Array:
        """Make one of our arrays."""
        stem, _, field = name.removeprefix(_MOMENTS).rpartition(".")
        if item == "weights" or name.startswith(_LOW):
            weight = name.removeprefix(_LOW) if item == "optimizer" else name
            stored = [self._one("weights", weight), self._one("optimizer", _LOW + weight)]

            def make(high: jax.Array, low: jax.Array | None) -> jax.Array:
                x = high.astype(jnp.float32) if low is None else joined(high, low)
                return x if like.dtype == jnp.float32 else split(x, None)[item == "optimizer"]

        elif field in Moment._fields and name.startswith(_MOMENTS):
            codes, bounds = (self._ours[item][f"{_MOMENTS}{stem}.{x}"] for x in Moment._fields)
            stored, axis = [self._one(item, stem)], axis_between(bounds.shape, codes.shape)

            def make(x: jax.Array) -> jax.Array:  # type: ignore[misc]
                return getattr(Moment.nearest(x, axis, codes.dtype), field)

        elif f"{_MOMENTS}{name}.codes" in self._theirs[item]:
            stored = [self._one(item, f"{_MOMENTS}{name}.{x}") for x in Moment._fields]

            def make(*moment: jax.Array) -> jax.Array:  # type: ignore[misc]
                return Moment(*moment).wide()

        else:
            other = name.removeprefix(_MOMENTS) if name.startswith(_MOMENTS) else _MOMENTS + name
            return self._read({item: {other: like}})[item][other]
        return jax.jit(make, out_shardings=like.sharding)(*stored).block_until_ready()

    def _one(self, item: str, name: str) -> jax.Array | None:
        """Read one of their arrays, if they have it."""
        if name not in self._theirs.get(item, {}):
            return None
        return self._read({item: {name: self._theirs[item][name]}})[item][name]


def shapes_in_form(spec: StateSpec, *, compact: bool) -> Items:
    """Return the stored arrays that the state of `spec` would have in the compact or full form."""
    config = spec.config.having({"optimizer.compact": compact})
    updater = updater_for(config.optimizer, on_devices=True)
    return stored_shapes(StateSpec(config, spec.layout, spec.skeleton, updater))
