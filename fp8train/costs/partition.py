"""Adds the collectives that XLA's partitioner will: a "reshard" wherever shardings disagree."""

from dataclasses import dataclass, field

from fp8train.costs.graph import Graph, Labels, Node, Spec, SplitAxes, Value
from fp8train.costs.primitives import ARITHMETIC, CASTS
from fp8train.costs.propagation import Propagation, carries, entries

# A partial sum passes through these, so that a constraint after them can scatter as it sums.
_LINEAR = ("transpose", "reshape", "squeeze", "convert_element_type", "constraint")


def partition(graph: Graph, propagation: Propagation) -> None:
    """Add the reshards that `graph` needs, and set every `split`, in place.

    Its shardings must have been propagated.
    """
    for value in graph.inputs:
        _settle(value)
    pass_ = _Pass(propagation, graph.users())
    for node in graph.nodes:
        pass_.add(node)
    graph.nodes = pass_.nodes


@dataclass
class _Pass:
    propagation: Propagation
    users: dict[Value, list[Node | None]]
    nodes: list[Node] = field(default_factory=list)
    partial: dict[Value, Labels] = field(default_factory=dict)  # sums that are still to be made
    moved: dict[tuple[Value, str], Value] = field(default_factory=dict)

    def add(self, node: Node) -> None:
        if node.name == "constraint" and node.inputs[0] not in self.partial:
            self._drop_needless_gather(node.inputs[0], node.outputs[0])
        for value in (*node.inputs, *node.outputs):
            _settle(value)
        if node.bodies:
            return self._add_with_bodies(node)
        partial = self.partial.pop(node.inputs[0], ()) if node.inputs else ()
        if node.name == "constraint" and node.inputs[0].spec != node.outputs[0].spec:
            # The partitioner moves an array to a sharding once, however often it is asked to.
            key = (node.inputs[0], str(node.outputs[0].spec))
            if key in self.moved:
                node.inputs = [self.moved[key]]
            else:
                node.name, node.params = "reshard", {"partial": partial}
                self.moved[key] = node.outputs[0]
            return self.nodes.append(node)
        results = list(node.outputs)
        if node.name not in ("constraint", "reshape", "enter", "leave"):
            partial += self._align(node)
        arrays = (*node.inputs, *node.outputs)
        node.split = SplitAxes(*(frozenset().union(*x) for x in zip(*(v.split for v in arrays))))  # noqa: B905
        self.nodes.append(node)
        for place, value in enumerate(results if partial else ()):
            (user, *others), made = self.users.get(value, [None]), node.outputs[place]
            if user and not others and user.name == "constraint":  # It says how to scatter the sum.
                value.spec, value.split = list(made.spec), made.split
            if user and not others and user.name in _LINEAR and made.spec == value.spec:
                node.outputs[place], self.partial[value] = value, partial
            else:
                made = node.outputs[place] = _copy(made, made.spec)
                self.nodes.append(
                    Node("reshard", [made], [value], {"partial": partial}, node.stack)
                )

    def _drop_needless_gather(self, source: Value, gathered: Value) -> None:
        """Cancel a gather whose reader takes the same shards back out, as XLA does."""
        chain, held = [gathered], _settled(source.spec)
        while len(users := self.users.get(chain[-1], [])) == 1 and (user := users[0]):
            if user.name in ARITHMETIC and _settled(user.outputs[0].spec) == held:
                for value in chain:
                    value.spec = list(held)
            if user.name not in CASTS:
                return
            chain.append(user.outputs[0])

    def _align(self, node: Node) -> Labels:
        """Gather what the operands cannot keep split. Returns the axes of a partial sum.

        Such a sum's terms get values of their own, sharded as the operands dictate.
        """
        if not any(value.split.over for value in node.inputs):
            return ()
        einsum, agreed = self.propagation.einsum(node), self.propagation.agree(node)
        for place, (value, letters) in enumerate(zip(node.inputs, einsum.inputs, strict=True)):
            wanted: Spec = [agreed.get(letter, ()) for letter in letters]
            node.inputs[place] = self._as(value, wanted, node.stack)
        if summed := self.propagation.summed(node, agreed):
            node.outputs = [
                _copy(value, [agreed.get(letter, ()) for letter in letters])
                for value, letters in zip(node.outputs, einsum.outputs, strict=True)
            ]
        return summed

    def _add_with_bodies(self, node: Node) -> None:
        first = len(node.inputs) - len(node.bodies[0].inputs)
        for place, (outer, inner) in enumerate(entries(node, node.bodies[0]), first):
            scanned: Spec = [tuple(node.split.over)] * (len(outer.shape) - len(inner.shape))
            node.inputs[place] = self._as(outer, scanned + inner.spec, node.stack)
        for body in node.bodies:
            partition(body, self.propagation)
        end = _Pass(self.propagation, {}, node.bodies[0].nodes)
        for place, (before, after) in enumerate(carries(node)):
            node.bodies[0].outputs[place] = end._as(after, before.spec, node.stack)
        self.nodes.append(node)

    def _as(self, value: Value, spec: Spec, stack: str) -> Value:
        """Return `value` resharded to `spec`. Taking a smaller shard needs no collective."""
        pairs = zip(value.spec, spec, strict=True)
        riders = self.propagation.riders
        if all(set(held or ()) <= {*(wanted or ()), *riders} for held, wanted in pairs):
            return value
        key = (value, str(spec))
        if key not in self.moved:
            self.moved[key] = _copy(value, spec)
            self.nodes.append(Node("reshard", [value], [self.moved[key]], {"partial": ()}, stack))
        return self.moved[key]


def _settled(spec: Spec) -> Spec:
    """Return `spec` with every undecided dimension marked as not split."""
    return [labels or () for labels in spec]


def _settle(value: Value) -> None:
    value.spec = _settled(value.spec)
    if any(value.spec):
        value.split = SplitAxes(frozenset().union(*filter(None, value.spec)), value.split.within)


def _copy(value: Value, spec: Spec) -> Value:
    copy = Value(value.shape, value.dtype, spec, split=SplitAxes(within=value.split.within))
    _settle(copy)
    return copy
