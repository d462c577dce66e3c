"""Adds up the cost of one device's kernels."""

from collections import defaultdict
from dataclasses import replace

from fp8train.costs.cost import Cost
from fp8train.costs.fusion import Fusion, Schedule, traffic_of
from fp8train.costs.graph import Node
from fp8train.costs.liveness import Homes, homes_of, is_free, occupancy
from fp8train.costs.lowering import Lowered
from fp8train.costs.placement import Placement
from fp8train.costs.reading import scope_of


def account(lowered: Lowered, placement: Placement) -> Cost:
    """Return a lowered function's total cost, with the cost of each of its named scopes."""
    resident = sum(map(placement.bytes, lowered.resident))
    scopes = _by_scope(lowered.schedule, placement, lowered.homes, resident)
    total = sum(scopes.values(), Cost(peak_hbm_bytes=resident))
    return replace(total, scopes=scopes)


def node_cost(node: Node, placement: Placement) -> Cost:
    """Return the part of a node's cost that does not depend on fusion, without its bodies'."""
    if node.bodies or node.name == "barrier":
        unstated = node.name == "loop" and node.params["trips"] is None
        return Cost(uncosted=frozenset(["while"] * unstated))
    tables: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(int))
    share = placement.share(node.split)
    for work in filter(lambda work: work.flops, node.work):
        tables["flops_by_dtype"][work.dtype] += work.flops * share
        if work.unit != "vector":
            tables["matmul_flops"][work.dtype] += work.flops * share
    for transfer in placement.transfers(node):
        tables["collective_bytes"][transfer.kind] += transfer.payload
        for axis, sent, hops in placement.sends(transfer):
            tables["interconnect_bytes"][axis] += sent
            tables["interconnect_hops"][axis] += hops
    parts = zip((*node.inputs, *node.outputs), sum(traffic_of(node), []), strict=True)  # noqa: RUF017
    moved = _stated_bytes(node, placement) or sum(placement.bytes(x) * part for x, part in parts)
    return Cost(
        flops=sum(work.flops for work in node.work) * share,
        unfused_hbm_bytes=moved,
        uncosted=frozenset().union(*(work.uncosted for work in node.work)),
        **{name: dict(table) for name, table in tables.items()},  # type: ignore[arg-type]
    )


def kernel_bytes(kernel: Fusion, placement: Placement) -> float:
    """Return the bytes that a kernel with no bodies reads and writes."""
    arrays = (*kernel.reads.items(), *kernel.writes.items())
    stated = _stated_bytes(kernel.root, placement)
    return stated or sum(placement.bytes(value) * part for value, part in arrays)


def _stated_bytes(node: Node, placement: Placement) -> float:
    return sum(work.hbm_bytes or 0 for work in node.work) * placement.share(node.split)


def _by_scope(
    schedule: Schedule, placement: Placement, homes: Homes, base: float
) -> dict[str, Cost]:
    """Return a schedule's cost by named scope. `base` is the memory that its callers hold."""
    scopes: dict[str, Cost] = defaultdict(Cost)
    for kernel, used, _ in occupancy(schedule, placement, homes):
        if is_free(kernel, placement):
            continue
        for node in kernel.nodes:
            scopes[scope_of(node.stack)] += node_cost(node, placement)
        own, peak = scope_of(kernel.root.stack), base + used
        moved = 0 if kernel.bodies else kernel_bytes(kernel, placement)
        scopes[own] += Cost(hbm_bytes=moved, peak_hbm_bytes=peak)
        if not kernel.bodies:
            continue
        branches = [_by_scope(x, placement, homes_of(kernel, x), peak) for x in kernel.bodies]
        totals = [sum(branch.values(), Cost()) for branch in branches]
        dearest = max(range(len(totals)), key=lambda at: (totals[at].flops, totals[at].hbm_bytes))
        for scope, cost in branches[dearest].items():
            scopes[scope] += cost * placement.trips(kernel.root)
        for other in totals[:dearest] + totals[dearest + 1 :]:  # It may run, and must fit if so.
            scopes[own] += Cost(peak_hbm_bytes=other.peak_hbm_bytes, uncosted=other.uncosted)
    return dict(scopes)
