"""One device's share of a graph, and what it sends to the others."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax

from fp8train.costs.graph import Labels, Node, SplitAxes, Value
from fp8train.costs.primitives import COLLECTIVES


class Transfer(NamedTuple):
    """One collective: its kind, its mesh axes and its size."""

    kind: str  # the collective's name in HLO
    axes: Labels  # of the mesh, major first
    payload: float  # bytes on one device: after a gather, or before a scatter or a sum


@dataclass
class Placement:
    """Maps a graph's labels to a mesh. Usually the labels are that mesh's own axes."""

    mesh: Mapping[str, int]
    axes: Mapping[str, Labels]  # the mesh axes for which each label stands
    parts: Mapping[str, float]  # into how many parts each label cuts the traced size
    traced: Mapping[str, int]  # the size that each label had in the trace

    @classmethod
    def on(cls, mesh: Mapping[str, int]) -> "Placement":
        return cls(mesh, {axis: (axis,) for axis in mesh}, mesh, mesh)

    def __post_init__(self) -> None:
        self.share = functools.cache(self._share)

    def bytes(self, value: Value) -> float:
        return value.nbytes * self.share(value.split)

    def trips(self, node: Node) -> float:
        """Return how often a node's body runs: once, unless it is a loop with a stated count."""
        trips = node.params.get("trips")
        return (1 if trips is None else trips) * self.share(node.split)

    def transfers(self, node: Node) -> list[Transfer]:
        """List the collectives that a node runs. Those among one device are left out."""
        if node.name == "reshard":
            found = list(self._reshard(node))
        elif kind := COLLECTIVES.get(node.name):
            # The transpose of a `shard_map` sums over every axis that its operand does not name.
            within = node.split.within
            axes = [x for x in collective_axes(node) if x in within or self.traced.get(x, 1) > 1]
            arrays = node.inputs if kind == "reduce-scatter" else node.outputs
            found = [Transfer(kind, self._mesh_axes(axes), sum(map(self.bytes, arrays)))]
        else:
            return []
        return [transfer for transfer in found if transfer.axes]

    def sends(self, transfer: Transfer) -> Iterator[tuple[str, float, int]]:
        """Yield each axis of a transfer, with the bytes that a device sends and their hops.

        Rings work through the axes in turn, with the most data on the minor one.
        """
        kind, axes, payload = transfer
        for axis in reversed(axes):
            size = self.mesh[axis]
            if kind == "collective-permute":
                yield axis, payload, 1
            elif kind == "all-to-all":
                yield axis, payload * (size - 1) / size, 1
            else:
                rounds = 2 if kind == "all-reduce" else 1
                yield axis, rounds * payload * (size - 1) / size, rounds * (size - 1)
                payload /= size

    def _share(self, split: SplitAxes) -> float:
        whole = math.prod(self.traced.get(label, 1) for label in split.within)
        parts = math.prod(self.parts[label] for label in split.over | split.within)
        return 1 if whole == parts else whole / parts

    def _mesh_axes(self, labels: Iterable[str]) -> Labels:
        wanted = {axis for label in labels for axis in self.axes.get(label, ())}
        return tuple(axis for axis, size in self.mesh.items() if axis in wanted and size > 1)

    def _reshard(self, node: Node) -> Iterator[Transfer]:
        (source,), (target,) = node.inputs, node.outputs
        before, after = (
            {axis: at for at, labels in enumerate(x.spec) for axis in self._mesh_axes(labels or ())}
            for x in (source, target)
        )
        summed = self._mesh_axes(node.params["partial"])
        scattered = tuple(axis for axis in summed if axis in after)
        held = self.bytes(source)
        yield Transfer("reduce-scatter", scattered, held)
        held /= math.prod(self.mesh[axis] for axis in after if axis not in before)
        yield Transfer("all-reduce", tuple(axis for axis in summed if axis not in after), held)
        moved = tuple(axis for axis in before if after.get(axis, before[axis]) != before[axis])
        yield Transfer("all-to-all", moved, held)
        gathered = tuple(axis for axis in self.mesh if axis in before and axis not in after)
        yield Transfer("all-gather", gathered, self.bytes(target))


def collective_axes(node: Node) -> Labels:
    """Return the named axes of an explicit collective."""
    axes = jax.tree.leaves(node.params.get("axes", node.params.get("axis_name")))
    return tuple(axis for axis in axes if not isinstance(axis, int))
