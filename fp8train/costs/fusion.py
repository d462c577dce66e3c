"""Groups a graph's nodes into kernels, and so decides which arrays reach memory.

Elementwise operations fuse into what reads them, once for each reader, unless storing their result
moves fewer bytes. Kernels that pass over the same array then merge. Nothing fuses into a matmul.
"""

import collections
from dataclasses import dataclass, field

from fp8train.costs import primitives
from fp8train.costs.graph import Graph, Node, Value
from fp8train.costs.rules import USER_RULES

_MOST_READERS = 8  # Beyond this, an exact count changes no decision.

_Reads = frozenset[tuple[Value, float, Value | None]]
"""Arrays in memory, each with the fraction that is read, and the slice that reads it."""


@dataclass(eq=False)
class Fusion:
    """One kernel: the nodes fused into it, and the arrays that it reads and writes."""

    root: Node
    nodes: list[Node]  # Each node belongs to one kernel, though several may compute it.
    reads: dict[Value, float]  # the fraction of each array
    writes: dict[Value, float]
    overwritable: list[Value]  # the operands whose buffers a result may take, if they are done with
    bodies: list["Schedule"] = field(default_factory=list)


@dataclass(eq=False)
class Schedule:
    """A graph's kernels, in the order in which they run."""

    inputs: list[Value]
    kernels: list[Fusion]
    outputs: list[Value]


def fuse(graph: Graph) -> Schedule:
    """Group the graph's nodes into kernels, in the order in which they run."""
    return _Fuser(graph).schedule()


def is_rename(node: Node) -> bool:
    """Whether the node's result is its operand's buffer."""
    if node.name in USER_RULES or not node.inputs or len(node.outputs) != 1:
        return False
    source, result = node.inputs[0], node.outputs[0]
    if node.name in ("pad", "slice", "broadcast_in_dim", "convert_element_type"):
        return (source.size, source.dtype) == (result.size, result.dtype)
    kinds = (primitives.RENAMES, primitives.RESHAPES, ("constraint", "enter", "leave"))
    return any(node.name in kind for kind in kinds)


def traffic_of(node: Node) -> tuple[list[float], list[float]]:
    """Return the fraction of each operand that a node reads, and of each result it writes."""
    reads, writes = [1.0] * len(node.inputs), [1.0] * len(node.outputs)
    if node.name in primitives.SLICES:
        reads[0] = min(sum(x.size for x in node.outputs) / max(node.inputs[0].size, 1), 1)
    elif node.name in primitives.UPDATES:
        scatter = node.name in primitives.SCATTERS
        writes[0] = min(node.inputs[1 + scatter].size / max(node.inputs[0].size, 1), 1)
        reads[0] = writes[0] * scatter
    return reads, writes


def _is_fusible(node: Node) -> bool:
    return node.name in primitives.FUSIBLE and node.name not in USER_RULES


def _takes_producers(node: Node) -> bool:
    """Whether the elementwise operations that make its operands can fuse into it."""
    ends = node.name in primitives.REDUCTIONS or node.name in primitives.UPDATES
    return _is_fusible(node) or (ends and node.name not in USER_RULES)


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.source: dict[Value, Value] = {}
        self.on_chip: set[Value] = set()
        self.nodes = self._without_renames()
        self.inlined: dict[Value, tuple[Node, _Reads]] = {}
        self.placed: set[Node] = set()

    def schedule(self) -> Schedule:
        outputs = [self.source.get(value, value) for value in self.graph.outputs]
        stored, readers = self._demands(outputs)
        kernels = []
        for node in self.nodes:
            if not _takes_producers(node):
                kernels.append(self._alone(node))
                continue
            together = node.name == "reduce"  # All its results come from one pass.
            for value in node.outputs[:1] if together else node.outputs:
                parts = _totals(reads := self._reads(node, value))
                if _is_fusible(node) and value not in stored:
                    read = sum(leaf.nbytes * part for leaf, part in parts.items())
                    count = len(readers.get(value, ()))
                    if (count - 1) * read <= (count + 1) * value.nbytes:
                        self.inlined[value] = node, reads
                        continue
                writes = {value: traffic_of(node)[1][0]}
                writes |= dict.fromkeys(node.outputs * together, 1.0)
                kernels.append(Fusion(node, self._claim(node), parts, writes, list(parts)))
        return Schedule(self.graph.inputs, _merge_siblings(kernels), outputs)

    def _operands(self, node: Node) -> list[Value]:
        return [self.source.get(value, value) for value in node.inputs]

    def _without_renames(self) -> list[Node]:
        """Return the nodes that do work, and note the source of each renamed value.

        A matmul reads and writes its arrays transposed at no cost, unless they are FP8.
        """
        users, kept = self.graph.users(), []
        products: set[Value] = set()
        for node in self.graph.nodes:
            folds = node.name == "transpose" and node.inputs[0].dtype.itemsize > 1
            if folds and node.inputs[0] not in products:
                folds = all(user and user.name == "dot_general" for user in users[node.outputs[0]])
            if folds or is_rename(node):
                self.source[node.outputs[0]] = self._operands(node)[0]
                if node.params.get("name") == primitives.ON_CHIP or node.inputs[0] in self.on_chip:
                    self.on_chip.add(node.outputs[0])
            else:
                kept.append(node)
                products.update(node.outputs if node.name == "dot_general" else ())
        return kept

    def _demands(self, outputs: list[Value]) -> tuple[set[Value], dict[Value, set[Node]]]:
        """Return the values that must be in memory, and the kernels that would read the others."""
        stored = set(outputs)
        readers: dict[Value, set[Node]] = collections.defaultdict(set)
        for node in reversed(self.nodes):
            operands = self._operands(node)
            if not _takes_producers(node):
                stored.update(operands)
                continue
            stored.update(operands[:1] if node.name in primitives.UPDATES else ())
            kernels = {node}
            if _is_fusible(node) and stored.isdisjoint(node.outputs):
                kernels = set().union(*(readers[value] for value in node.outputs))
            for value in operands:
                if len(readers[value]) < _MOST_READERS:
                    readers[value] |= kernels
        return stored, readers

    def _reads(self, node: Node, result: Value) -> _Reads:
        parts = traffic_of(node)[0]
        found: _Reads = frozenset()
        if node.name in primitives.SLICES:
            parts[0] = min(result.size / max(node.inputs[0].size, 1), 1)
        for value, part in zip(self._operands(node), parts, strict=True):
            reads = self.inlined[value][1] if value in self.inlined else {(value, 1.0, None)}
            found |= reads if part == 1 else {(x, old * part, result) for x, old, _ in reads}
        return found

    def _claim(self, root: Node) -> list[Node]:
        """Return `root` and the nodes fused into it, except those that an earlier kernel has."""
        found, pending = [], [root]
        while pending:
            if (node := pending.pop()) not in self.placed:
                self.placed.add(node)
                found.append(node)
                pending += [self.inlined[x][0] for x in self._operands(node) if x in self.inlined]
        return found

    def _alone(self, node: Node) -> Fusion:
        """Return the kernel of a node with which nothing fuses."""
        matmul = any(work.unit != "vector" for work in node.work)
        reads: dict[Value, float] = {}
        for marked, value in zip(node.inputs, self._operands(node), strict=True):
            reads[value] = max(reads.get(value, 0), not (matmul and marked in self.on_chip))
        carry = []
        if node.name == "loop":
            rest = self._operands(node)[node.params["consts"] :]
            carry = rest[: node.params["carry"]] + rest[len(rest) - node.params.get("stacks", 0) :]
        elif node.name == "dot_general":  # A backend may have it add to a third operand.
            carry = self._operands(node)[2:]
        elif node.name in primitives.KERNELS:
            aliases = dict(node.params.get("input_output_aliases", ()))
            carry = [self._operands(node)[place] for place in aliases]
        writes, bodies = dict.fromkeys(node.outputs, 1.0), [fuse(body) for body in node.bodies]
        return Fusion(node, [node], reads, writes, list(dict.fromkeys(carry)), bodies)


def _totals(reads: _Reads) -> dict[Value, float]:
    totals: dict[Value, float] = {}
    for value, part, _ in reads:
        totals[value] = min(totals.get(value, 0) + part, 1)
    return totals


def _merge_siblings(kernels: list[Fusion]) -> list[Fusion]:
    """Move each kernel into an earlier one that passes over the same array, if its inputs allow."""
    merged: list[Fusion] = []
    ready_after: dict[Value, int] = {}  # the kernel that writes each value
    reduced: set[Value] = set()
    latest: dict[Value, int] = {}  # the last kernel that passed over each array

    def extent(kernel: Fusion) -> int:
        reduces = kernel.root.name in primitives.REDUCTIONS
        return kernel.root.inputs[0].size if reduces else next(iter(kernel.writes)).size

    for kernel in kernels:
        place = len(merged)
        if _takes_producers(kernel.root) and kernel.root.name not in primitives.UPDATES:
            shared = [x for x in (*kernel.reads, *kernel.writes) if x.size == extent(kernel)]
            first = max((ready_after.get(x, -1) + (x in reduced) for x in kernel.reads), default=0)
            hosts = [latest[x] for x in shared if latest.get(x, -1) >= max(first, 0)]
            place = max(hosts, default=place)
            latest |= dict.fromkeys(shared, place)
        if place == len(merged):
            merged.append(kernel)
        else:
            host = merged[place]
            host.nodes += kernel.nodes
            for value, part in kernel.reads.items():
                if value not in host.writes:
                    host.reads[value] = max(host.reads.get(value, 0), part)
            host.writes |= kernel.writes
            host.overwritable = list(host.reads)
        ready_after |= dict.fromkeys(kernel.writes, place)
        reduced.update(kernel.writes if kernel.root.name in primitives.REDUCTIONS else ())
    return merged
