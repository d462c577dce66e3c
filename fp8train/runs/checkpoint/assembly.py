"""Builds a state from a checkpoint's items, a few arrays at a time.

The largest come first, so each round's stored arrays lie in memory that later rounds will fill.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax

from fp8train.models.stored import Arrays
from fp8train.parallel.host_array import device_bytes, on_host
from fp8train.parallel.placement import shard_bytes, zeros
from fp8train.runs.checkpoint.items import Items, stored_shapes, stored_slots
from fp8train.runs.state import Slot, StateSpec, TrainState, from_slots, restored, slots
from fp8train.scaled.array import as_scaled, is_scaled

ReadItems = Callable[[Items], Items]
"""Given the shapes of some stored arrays, those arrays in their shards."""

_FULLEST = 1.05  # what a device may hold on the way, over what it holds of the state


class Assembly:
    """Joins stored arrays into the state of `spec`."""

    def __init__(self, spec: StateSpec) -> None:
        self._spec, self._slots, self.shapes = spec, stored_slots(spec), stored_shapes(spec)
        every = slots(spec.state_shapes, spec.skeleton.parameters)
        self._on_host = {slot: x for slot, x in every.items() if on_host(x)}

    def __call__(self, read: ReadItems, items: Collection[str]) -> TrainState:
        """Read these items into a state. What they lack is as at the start of a run."""
        scales = read({"scales": self.shapes["scales"]})["scales"] if "scales" in items else {}
        held = {s: scales[s.name] for s in self._slots if s.item == "scales" and scales}
        for some in self.rounds(items):
            held |= jax.block_until_ready(self.joining(some)(read(self.stored(some)), scales))
            held |= {s: self._on_host[s].like(held[s]) for s in some if s in self._on_host}
        return self._complete(held)

    def rounds(self, items: Collection[str]) -> Iterator[list[Slot]]:
        """Yield these items' slots, but for the scales, in groups that fit beside the state."""
        items = set(items) - {"scales"}
        size = {slot: shard_bytes(x) for slot, x in self._slots.items() if slot.item in items}
        for slot in (slot for slot in self._on_host if size.pop(slot, None)):
            yield [slot]  # It leaves the devices before the next one comes.
        room = _FULLEST * device_bytes(self._spec.state_shapes)
        some: list[Slot] = []
        for slot in sorted(size, key=lambda slot: -size[slot]):
            if some and size[slot] + shard_bytes(self.stored([*some, slot])) > room:
                yield some
                some = []
            some.append(slot)
            room -= size[slot]
        yield some

    def stored(self, some: list[Slot]) -> Items:
        """Return the shapes of these slots' stored parts."""
        found: Items = {}
        for slot in some:
            parts = {part.name: self.shapes[slot.item][part.name] for part in slot.parameter.parts}
            found.setdefault(slot.item, {}).update(parts)
        return found

    def joining(self, some: list[Slot]) -> Any:
        """Return the program that makes these slots of their parts and the saved scales."""
        shardings = jax.tree.map(lambda x: x.sharding, {slot: self._slots[slot] for slot in some})

        def join(items: Items, scales: Arrays) -> dict[Slot, Any]:
            return {slot: self._join(slot, items[slot.item], scales) for slot in some}

        return self._spec.layout.jit(join, out_shardings=shardings)

    def _join(self, slot: Slot, stored: Arrays, scales: Arrays) -> Any:
        like, recipe, x = self._slots[slot], self._spec.recipe, slot.parameter.join(stored)
        if not is_scaled(like):
            return restored(x, like)
        if scales:
            scale = scales[slot.scale_name]
            return as_scaled(x, scale, dtype=like.dtype, scale_dtype=like.scale.dtype)
        weight, moment = recipe.wrap(recipe.hold)({slot.name: x}, {slot.name: x})
        return (weight if slot.item == "weights" else moment)[slot.name]

    def _complete(self, held: dict[Slot, Any]) -> TrainState:
        """Fill in what is not `held`. An optimizer's first state may depend on the weights."""
        spec, parameters = self._spec, self._spec.skeleton.parameters
        every = slots(spec.state_shapes, parameters)
        lacking = {slot: x for slot, x in every.items() if slot not in held}

        def fresh(weights: Arrays) -> dict[Slot, Any]:
            new = slots(spec.new_state(weights), parameters)
            return {slot: new[slot] for slot in lacking}

        weights = {slot.name: x for slot, x in held.items() if slot.item == "weights"}
        if all(slot.item == "counters" for slot in lacking):
            held = held | zeros(lacking)
        else:
            shardings = jax.tree.map(lambda x: x.sharding, lacking)
            held = held | spec.layout.jit(fresh, out_shardings=shardings)(weights)
        return from_slots(spec.state_shapes, [held[slot] for slot in every])
