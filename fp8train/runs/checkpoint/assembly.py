"""Builds a state from a checkpoint's items, a few arrays at a time.

The largest come first, so each round's stored arrays lie in memory that later rounds will fill.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax

from fp8train.models import stored as portable
from fp8train.parallel.placement import shard_bytes
from fp8train.runs.checkpoint.items import MOMENTS, Items, Slot, slots, stored_shapes
from fp8train.runs.state import Arrays, TrainState
from fp8train.scaled.array import as_scaled, is_scaled
from fp8train.training.step import Program

Read = Callable[[Items], Items]
"""Given the shapes of some stored arrays, those arrays in their shards."""

_FULLEST = 1.05  # what a device may hold on the way, over what it holds of the state


class Assembly:
    def __init__(self, program: Program) -> None:
        self._program, self._slots = program, slots(program.state_shapes)
        self.shapes = stored_shapes(program.state_shapes, program.layout)
        self._parts = {
            slot: list(jax.eval_shape(slot.stored, x)) for slot, x in self._slots.items()
        }

    def __call__(self, read: Read, items: Collection[str]) -> TrainState:
        """The state that holds these of the items. What they lack is as at the start of a run."""
        small: Items = {"scales": self.shapes["scales"]} if "scales" in items else {}
        if "optimizer" in items:
            small["optimizer"] = {"count": self.shapes["optimizer"]["count"]}
        small = read(small) if small else {}
        scales = small.get("scales", {})
        held: dict[Slot, Any] = {}
        for some in self.rounds(items):
            held |= jax.block_until_ready(self.joining(some)(read(self.stored(some)), scales))
        return self._complete(held, scales, small.get("optimizer", {}).get("count"))

    def rounds(self, items: Collection[str]) -> Iterator[list[Slot]]:
        size = {slot: shard_bytes(x) for slot, x in self._slots.items() if slot.item in items}
        room = _FULLEST * shard_bytes(self._program.state_shapes)
        some: list[Slot] = []
        for slot in sorted(size, key=lambda slot: -size[slot]):
            if some and size[slot] + shard_bytes(self.stored([*some, slot])) > room:
                yield some
                some = []
            some.append(slot)
            room -= size[slot]
        yield some

    def stored(self, some: list[Slot]) -> Items:
        """The shapes of their parts."""
        found: Items = {}
        for slot in some:
            parts = {name: self.shapes[slot.item][name] for name in self._parts[slot]}
            found.setdefault(slot.item, {}).update(parts)
        return found

    def joining(self, some: list[Slot]) -> Any:
        """The program that makes these slots of their parts and the saved scales."""
        shardings = jax.tree.map(lambda x: x.sharding, {slot: self._slots[slot] for slot in some})

        def join(items: Items, scales: Arrays) -> dict[Slot, Any]:
            return {slot: self._join(slot, items[slot.item], scales) for slot in some}

        return self._program.jit(join, out_shardings=shardings)

    def _join(self, slot: Slot, stored: Arrays, scales: Arrays) -> Any:
        like, program = self._slots[slot], self._program
        parts = {name.removeprefix(slot.prefix): stored[name] for name in self._parts[slot]}
        fused = portable.from_portable(parts, getattr(program.config.model, "kv_heads", None))
        if is_scaled(like) and scales:
            types = {"dtype": like.dtype, "scale_dtype": like.scale.dtype}
            return as_scaled(fused[slot.name], scales[slot.scale_name], **types)
        held = program.hold(fused, {})[0] if slot.owner == "weights" else program.hold({}, fused)[1]
        return held[slot.name]

    def _complete(self, held: dict[Slot, Any], scales: Arrays, count: Any) -> TrainState:
        def of(owner: str) -> dict[str, Any]:
            return {slot.name: x for slot, x in held.items() if slot.owner == owner}

        program = self._program
        lacking = [
            field for field in TrainState._fields[1:] if field != "optimizer" or count is None
        ]

        @functools.partial(
            program.jit, out_shardings={f: getattr(program.shardings, f) for f in lacking}
        )
        def fresh() -> dict[str, Any]:
            state = program.new_state()
            return {field: getattr(state, field) for field in lacking}

        state = program.state_shapes._replace(weights=of("weights"), **fresh())
        if count is not None:
            moments = {moment: of(moment) for moment in MOMENTS}
            state = state._replace(optimizer=state.optimizer._replace(count=count, **moments))
        return state._replace(
            scales={name: scales.get(name, x) for name, x in state.scales.items()}
        )
