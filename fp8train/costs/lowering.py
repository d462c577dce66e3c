"""Lowers a traced function to the kernels of one device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from fp8train.costs.fusion import Schedule, fuse
from fp8train.costs.graph import Graph, Spec, Value
from fp8train.costs.liveness import Homes
from fp8train.costs.pallas import kernel_work
from fp8train.costs.partition import partition
from fp8train.costs.primitives import KERNELS
from fp8train.costs.propagation import Propagation, Riders
from fp8train.costs.pruning import prune
from fp8train.costs.reading import JaxprReader
from fp8train.costs.rules import USER_RULES, work_of


@dataclass(frozen=True)
class Lowered:
    """A function's partitioned graph, its kernels, and the arrays that stay in memory."""

    graph: Graph
    schedule: Schedule
    resident: list[Value]  # the arguments and the constants: in memory from start to end
    homes: Homes


def lower(
    jaxpr: Any,
    specs: Sequence[Spec | None],
    donated: Sequence[bool],
    reader: JaxprReader,
    *,
    out_shardings: Sequence[Any] = (),
    riders: Riders | None = None,
    gathered: Collection[str] = (),
    adapt: Callable[[Graph], None] = lambda graph: None,
) -> Lowered:
    """Read, prune, partition and fuse a jaxpr.

    `specs` and `donated` have an entry for each argument. `riders` and `gathered` are those of
    `Propagation`. `adapt` may add what a backend adds, once the graph is partitioned.
    """
    graph = reader.graph(jaxpr, jaxpr.in_avals)
    for value, spec in zip(graph.inputs, specs, strict=True):
        value.spec = spec or value.spec
    reader.donated.update(compress(graph.inputs, donated))
    for place, sharding in enumerate(out_shardings):
        graph.outputs[place] = reader.constrain(graph.outputs[place], sharding, graph.nodes)
    prune(graph)
    read = set(graph.outputs)
    for node in graph.walk():
        read.update(node.inputs)
        if node.name in KERNELS and node.name not in USER_RULES:
            node.work = tuple(kernel_work(node))
        elif not node.bodies:
            node.work = work_of(node.name, node.inputs, node.outputs, node.params)
    propagation = Propagation(reader.sizes, riders or {}, gathered)
    propagation.run(graph)
    partition(graph, propagation)
    adapt(graph)
    schedule = fuse(graph)
    resident = [*graph.inputs, *(value for value in reader.constants if value in read)]
    return Lowered(graph, schedule, resident, _homes(graph, schedule, reader.donated))


def _homes(graph: Graph, schedule: Schedule, donated: set[Value]) -> Homes:
    """As JAX does, give each result the first donated argument of its shape and type."""
    gifts = [value for value in graph.inputs if value in donated]
    homes = {}
    for result, stored in zip(graph.outputs, schedule.outputs, strict=True):
        kind = (result.shape, result.dtype, result.split)
        if gift := next((x for x in gifts if (x.shape, x.dtype, x.split) == kind), None):
            gifts.remove(gift)
            homes[stored] = gift
    return homes
