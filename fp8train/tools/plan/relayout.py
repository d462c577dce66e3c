"""The copies that XLA makes around a collective, which can join or split only a leading axis.

To gather another axis, it transposes the shard, and then the whole. So does a scatter, in reverse.
Such a transpose costs nothing if it fuses with its neighbour. Nor does it if it moves the last axis
of a matmul's operand or result, since a GEMM takes a matrix either way.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fp8train.costs.fusion import is_rename
from fp8train.costs.graph import Graph, Node, Value
from fp8train.costs.placement import Placement
from fp8train.costs.primitives import FUSIBLE
from fp8train.tools.plan.kernels import is_own_gemm


class Relayout(NamedTuple):
    """What the transposes around one collective cost a device, in bytes."""

    traffic: float = 0
    scratch: float = 0  # the second copy of the whole array


def note_neighbours(graph: Graph) -> None:
    """Tell each reshard what makes its operand, and what reads its result."""
    users, makers = graph.users(), graph.makers()

    def maker(value: Value) -> Node | None:
        node = makers.get(value)
        return maker(node.inputs[0]) if node and _is_view(node) else node

    def readers(value: Value) -> Iterator[Node | None]:
        for node in users.get(value, []):
            yield from readers(node.outputs[0]) if node and _is_view(node) else [node]

    for node in graph.nodes:
        if node.name == "reshard":
            sides = [maker(node.inputs[0])], list(readers(node.outputs[0]))
            node.params = {**node.params, "neighbours": sides}


def relayout(node: Node, placement: Placement) -> Relayout:
    """Return what the transposes around a node cost. Only a gather or a scatter has any."""
    kinds = {x.kind for x in placement.transfers(node)} if node.name == "reshard" else set()
    if kinds.isdisjoint(("all-gather", "reduce-scatter")):
        return Relayout()
    arrays = (*node.inputs, *node.outputs)
    before, after = (_sizes(value, placement) for value in arrays)
    axis = next((at for at, size in enumerate(before) if size != after[at]), 0)
    if math.prod(before[:axis]) <= 1:
        return Relayout()

    def absorbs(other: Node | None) -> bool:
        if other is None or other.name in (*FUSIBLE, "reshard", "barrier", "loop"):
            return True
        return axis == len(before) - 1 and (other.name == "dot_general" or is_own_gemm(other))

    sides = zip(map(placement.bytes, arrays), node.params["neighbours"], strict=True)
    copied = [size for size, others in sides if not all(map(absorbs, others))]
    whole = max(map(placement.bytes, arrays))
    return Relayout(2 * sum(copied), whole * (whole in copied))


def _is_view(node: Node) -> bool:
    return is_rename(node) or node.name == "transpose"


def _sizes(value: Value, placement: Placement) -> list[float]:
    """Return the shape of one device's shard."""
    parts = (math.prod(placement.parts[x] for x in labels or ()) for labels in value.spec)
    return [size / count for size, count in zip(value.shape, parts, strict=True)]
