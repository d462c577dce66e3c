"""Drops what no result depends on, inside loops and branches too."""

from collections.abc import Sequence
from itertools import compress

from fp8train.costs.graph import Graph, Node, Value


def prune(graph: Graph) -> None:
    """Remove the graph's dead nodes, and the dead inputs and outputs of its loops, in place."""
    live = _live(graph, graph.outputs)
    graph.nodes = [node for node in graph.nodes if _runs(node, live)]
    for node in graph.nodes:
        if not node.bodies:
            continue
        inputs, outputs = _needed(node, live)
        if node.name == "loop":
            consts, carry = node.params["consts"], node.params["carry"]
            kept = {"consts": sum(inputs[:consts]), "carry": sum(outputs[:carry])}
            node.params = {**node.params, **kept}
        for body in node.bodies:
            body.inputs = list(compress(body.inputs, inputs[len(inputs) - len(body.inputs) :]))
            body.outputs = list(compress(body.outputs, outputs))
            prune(body)
        node.inputs = list(compress(node.inputs, inputs))
        node.outputs = list(compress(node.outputs, outputs))


def _runs(node: Node, live: set[Value]) -> bool:
    return node.effectful or not live.isdisjoint(node.outputs)


def _live(graph: Graph, results: Sequence[Value]) -> set[Value]:
    live = set(results)
    for node in reversed(graph.nodes):
        if _runs(node, live):
            needed = compress(node.inputs, _needed(node, live)[0]) if node.bodies else node.inputs
            live.update(needed)
    return live


def _needed(node: Node, live: set[Value]) -> tuple[list[bool], list[bool]]:
    """Return masks of the inputs and the outputs of a loop or a `cond` that are not dead."""
    outputs = [value in live for value in node.outputs]

    def read(body: Graph) -> list[bool]:
        inner = _live(body, list(compress(body.outputs, outputs)))
        return [value in inner for value in body.inputs]

    if node.name == "cond":
        return [True, *map(any, zip(*map(read, node.bodies), strict=True))], outputs
    consts, carry = node.params["consts"], node.params["carry"]
    while True:  # A carry that nobody reads afterwards may still feed one that is read.
        inputs = read(node.bodies[0])
        carried = [a or b for a, b in zip(inputs[consts:], outputs[:carry], strict=False)]
        if carried == outputs[:carry]:
            inputs[consts : consts + carry] = carried
            return inputs, outputs
        outputs[:carry] = carried
