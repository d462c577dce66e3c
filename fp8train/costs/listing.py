"""The costed jaxpr as text."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from fp8train.costs.account import node_cost
from fp8train.costs.fusion import is_rename
from fp8train.costs.graph import Graph, Node, Value
from fp8train.costs.placement import Placement
from fp8train.costs.reading import scope_of

_WIDEST = 72  # The notes line up, except after a longer equation.


def listing(graph: Graph, placement: Placement) -> str:
    """Format the graph an equation a line, with what one unfused run of it costs one device."""
    numbers: dict[Value, int] = defaultdict(itertools.count().__next__)

    def name(value: Value) -> str:
        return "literal" if value.literal else f"v{numbers[value]}"

    def typed(values: list[Value]) -> str:
        return " ".join(f"{name(x)}:{x.dtype}[{_dimensions(x)}]" for x in values)

    def lines(graph: Graph, indent: str) -> Iterator[tuple[str, str]]:
        yield f"{indent}take {typed(graph.inputs)}", ""
        for node in graph.nodes:
            equation = [typed(node.outputs), "=", node.name, *map(name, node.inputs)]
            yield indent + " ".join(equation), ", ".join(_notes(node, placement))
            for body in node.bodies:
                yield from lines(body, indent + "    ")
        yield f"{indent}give {' '.join(map(name, graph.outputs))}", ""

    found = list(lines(graph, ""))
    width = max((len(text) for text, note in found if note and len(text) <= _WIDEST), default=0)
    return "\n".join(f"{text:<{width}}  # {note}" if note else text for text, note in found)


def _dimensions(value: Value) -> str:
    pairs = zip(value.shape, value.spec, strict=True)
    return ",".join("@".join([str(size), *(labels or ())]) for size, labels in pairs)


def _notes(node: Node, placement: Placement) -> Iterator[str]:
    cost = node_cost(node, placement)
    if node.name == "loop":
        yield f"{placement.trips(node):,.0f} trips"
    if cost.flops:
        yield f"{cost.flops:,.0f} FLOPs"
    if cost.unfused_hbm_bytes and not is_rename(node):
        yield f"{cost.unfused_hbm_bytes:,.0f} bytes"
    for kind, axes, payload in placement.transfers(node):
        yield f"{kind} of {payload:,.0f} bytes over {' and '.join(axes)}"
    if cost.uncosted:
        yield f"not costed: {' '.join(sorted(cost.uncosted))}"
    if scope := scope_of(node.stack):
        yield f"in {scope}"
