"""Gives every array a sharding, from the few that the program pins.

Shardings flow forward. They flow backward only into dimensions that nothing has decided, such as
those of an array of zeros.
"""

import functools
import itertools
import operator
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fp8train.costs.dimensions import Einsum, einsum_of
from fp8train.costs.graph import Graph, Labels, Node, Spec, SplitAxes, Value
from fp8train.costs.placement import collective_axes
from fp8train.costs.primitives import CASTS, COLLECTIVES, DOTS

Riders = Mapping[str, str | None]
"""Labels that mark a dimension whose size is left open, so that one trace serves many sizes.

No constraint removes one. Out of a `shard_map`, each rides on the mesh axis that it maps to here.
"""


@dataclass
class Propagation:
    """The pass that infers the sharding of every array in a graph."""

    sizes: Mapping[str, int]
    riders: Riders
    gathered: Collection[str]  # labels that no matmul's operand keeps

    def __post_init__(self) -> None:
        self.einsum = functools.cache(einsum_of)
        self._pins: dict[Node, dict[Hashable, Labels | None]] = {}

    def run(self, graph: Graph) -> None:
        self._find_pins(graph)
        for _ in range(2):  # The second round sees what the first found for each loop's carry.
            self._forward(graph)
            self._backward(graph)
        self._forward(graph)

    def agree(self, node: Node) -> dict[Hashable, Labels]:
        """Choose the labels over which each of a node's einsum letters is split.

        An axis serves only one letter: that to which the result is pinned, or else a kept one, of
        the larger array.
        """
        einsum: Einsum = self.einsum(node)
        kept = {letter for letters in einsum.outputs for letter in letters}
        pins = self._pins.get(node, {})
        offers = [
            (not pins.get(letter), letter not in kept, -len(labels), -value.size, letter, labels)
            for value, letters in zip(node.inputs, einsum.inputs, strict=True)
            for letter, labels in zip(letters, value.spec, strict=True)
            if letter is not None and labels is not None
        ]
        agreed: dict[Hashable, Labels] = {}
        taken = set(self.gathered if node.name in DOTS else ())
        for *_, letter, labels in sorted(offers, key=lambda offer: offer[:4]):
            if not agreed.get(letter):
                agreed[letter] = tuple(label for label in labels if label not in taken)
                taken.update(labels)
        return agreed

    def summed(self, node: Node, agreed: Mapping[Hashable, Labels]) -> Labels:
        """Return the axes over which the node's results are partial sums."""
        kept = {letter for letters in self.einsum(node).outputs for letter in letters}
        labels = (label for letter in agreed if letter not in kept for label in agreed[letter])
        return tuple(label for label in labels if label not in self.riders)

    def _find_pins(self, graph: Graph) -> None:
        """Note the sharding asked of each matmul whose result goes straight to a constraint."""
        dots: dict[Value, Node] = {}
        for node in graph.walk():
            if node.name in DOTS:
                dots[node.outputs[0]] = node
            elif node.inputs and (dot := dots.get(node.inputs[0])):
                if node.name in CASTS or node.name == "reduce_precision":  # remat adds that
                    dots[node.outputs[0]] = dot
                elif node.name == "constraint":
                    letters = self.einsum(dot).outputs[0]
                    self._pins[dot] = dict(zip(letters, node.params["spec"], strict=True))

    def _forward(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.bodies:
                self._forward_through(node)
                continue
            within = self._within(node)
            for value in node.outputs:
                value.split = SplitAxes(within=within)
            if not any(value.shape for value in node.outputs) or node.name == "enter":
                continue
            result = node.outputs[0]
            if node.name == "constraint":
                result.spec = [
                    old if new is None else self._meant(new, old or ()) + self._riding(old)
                    for new, old in zip(node.params["spec"], node.inputs[0].spec, strict=True)
                ]
            elif node.name == "leave":
                inside = node.inputs[0].split.within
                result.spec = [
                    self._meant(labels, inside) + self._carried_by(labels, inside)
                    for labels in node.params["spec"]
                ]
            elif node.name == "reshape":
                _overwrite(result, self._reshaped(node.inputs[0], result.shape))
            else:
                self._forward_by_letters(node)

    def _forward_by_letters(self, node: Node) -> None:
        agreed = self.agree(node)
        if self.summed(node, agreed):  # What reads the sum may want it scattered.
            agreed = {letter: labels for letter, labels in agreed.items() if labels}
        agreed[None] = ()
        for value, letters in zip(node.outputs, self.einsum(node).outputs, strict=True):
            _overwrite(value, [agreed.get(letter) for letter in letters])

    def _forward_through(self, node: Node) -> None:
        for body in node.bodies:
            for outer, inner in entries(node, body):
                _overwrite(inner, outer.spec[len(outer.shape) - len(inner.shape) :])
                inner.split = outer.split
            for before, after in carries(node):
                _overwrite(before, [a or b for a, b in zip(before.spec, after.spec, strict=True)])
            self._forward(body)
        scanned = [
            x.spec[0] for x, inner in entries(node, node.bodies[0]) if x.shape != inner.shape
        ]
        leading = self._riding([label for labels in scanned for label in labels or ()])
        if node.name == "loop":
            node.split = SplitAxes(frozenset(leading))
        for outer, inner in zip(node.outputs, node.bodies[0].outputs, strict=True):
            _overwrite(outer, [leading] * (len(outer.shape) - len(inner.shape)) + inner.spec)
            outer.split = inner.split
        for outer, (before, _) in zip(node.outputs, carries(node), strict=False):
            _overwrite(outer, before.spec)

    def _backward(self, graph: Graph) -> None:
        for node in reversed(graph.nodes):
            for body in node.bodies:
                for outer, inner in zip(node.outputs, body.outputs, strict=True):
                    _fill(inner, outer.spec[len(outer.shape) - len(inner.shape) :])
                for before, after in carries(node):
                    _fill(before, after.spec)
                self._backward(body)
                for outer, inner in entries(node, body):
                    _fill(outer, [None] * (len(outer.shape) - len(inner.shape)) + inner.spec)
            if node.bodies or not any(None in value.spec for value in node.inputs):
                continue
            if node.name == "constraint":
                _fill(node.inputs[0], node.outputs[0].spec)
            elif node.name == "reshape":
                _fill(node.inputs[0], self._reshaped(node.outputs[0], node.inputs[0].shape))
            elif node.name not in ("enter", "leave"):
                einsum = self.einsum(node)
                known: dict[Hashable, Labels | None] = {}
                for value, letters in zip(node.outputs, einsum.outputs, strict=True):
                    known.update(zip(letters, value.spec, strict=True))
                known |= {**self.agree(node), None: None}
                for value, letters in zip(node.inputs, einsum.inputs, strict=True):
                    _fill(value, [known.get(letter) for letter in letters])

    def _within(self, node: Node) -> frozenset[str]:
        """Return the axes along which a node's results are shards, inside a `shard_map`."""
        if node.name == "leave":
            return frozenset()
        within = frozenset().union(*(value.split.within for value in node.inputs))
        if node.name == "enter":
            return within.union(*filter(None, node.inputs[0].spec))
        kind = COLLECTIVES.get(node.name)
        if kind in ("all-reduce", "all-gather"):
            axes = collective_axes(node)
            return within.difference(axes, self._carried_by(axes, within))
        return within.union(collective_axes(node)) if kind == "reduce-scatter" else within

    def _reshaped(self, value: Value, shape: tuple[int, ...]) -> Spec:
        """Return the spec of `value` after a reshape to `shape`.

        A label goes to the dimension in which its cut through the flat array falls.
        """
        decided = all(x is not None or n == 1 for x, n in zip(value.spec, value.shape, strict=True))
        spec: Spec = [() if decided else None] * len(shape)
        ends = list(itertools.accumulate(shape, operator.mul))
        starts = itertools.accumulate(value.shape, operator.mul, initial=1)
        for labels, cut in zip(value.spec, starts, strict=False):
            for label in labels or ():
                if (axis := next((a for a, end in enumerate(ends) if end > cut), None)) is not None:
                    spec[axis] = (*(spec[axis] or ()), label)
                cut *= self.sizes.get(label, 1)
        return spec

    def _meant(self, labels: Labels, held: Collection[str]) -> Labels:
        """From several labels, drop the axes of size 1 that are not `held`.

        A `shard_map` stacks its residuals over every axis, and one of size 1 may split nothing.
        """
        if len(labels) < len(self.sizes) and set(labels) & set(self.gathered):
            return labels  # A weight's, or its gradient's.
        return tuple(x for x in labels if len(labels) == 1 or self.sizes[x] > 1 or x in held)

    def _riding(self, labels: Sequence[str] | None) -> Labels:
        return tuple(rider for rider in self.riders if rider in (labels or ()))

    def _carried_by(self, axes: Labels, within: frozenset[str]) -> Labels:
        return tuple(r for r, axis in self.riders.items() if r in within and axis in axes)


def entries(node: Node, body: Graph) -> Iterator[tuple[Value, Value]]:
    """Pair each operand of a loop or a `cond` with the input that stands for it in `body`."""
    return zip(node.inputs[len(node.inputs) - len(body.inputs) :], body.inputs, strict=True)


def carries(node: Node) -> list[tuple[Value, Value]]:
    """Return each carry of a loop twice: as a trip receives it, and as it hands it on."""
    if node.name != "loop":
        return []
    body, carry = node.bodies[0], node.params["carry"]
    return list(zip(body.inputs[node.params["consts"] :], body.outputs[:carry], strict=False))


def _overwrite(value: Value, spec: Spec) -> None:
    """Give `value` each dimension that `spec` decides. A label leaves the one that it had."""
    decided = {label for labels in spec for label in labels or ()}
    stale = (None if old and decided.intersection(old) else old for old in value.spec)
    value.spec = [old if new is None else new for old, new in zip(stale, spec, strict=True)]


def _fill(value: Value, spec: Spec) -> None:
    """Decide the undecided dimensions of `value` as `spec` does, with labels that it lacks."""
    taken = {label for labels in value.spec for label in labels or ()}
    for axis, new in enumerate(spec):
        if value.spec[axis] is None and new is not None:
            value.spec[axis] = tuple(label for label in new if label not in taken)
