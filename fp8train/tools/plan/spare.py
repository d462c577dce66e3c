"""The spare memory that XLA's scheduler spends, among unrolled layers, to hide collectives.

It works back from a step's end. So the gradients' sums come last, with the weight gradients' GEMMs
beside them, whose operands wait. The gathers get what compute is left, and the rest come first.
"""

from collections.abc import Iterator
from dataclasses import replace

from fp8train.costs.fusion import Fusion, Schedule
from fp8train.costs.graph import Value
from fp8train.costs.liveness import Homes, homes_of, occupancy
from fp8train.costs.placement import Placement
from fp8train.costs.rates import Rates
from fp8train.tools.plan.memory import Memory
from fp8train.tools.plan.timing import timing_of
from fp8train.tools.plan.tracing import Step

_LIMIT = 0.95  # of the room, as `xla_gpu_memory_limit_slop_factor` has it


def with_spare(step: Step, memory: Memory, rates: Rates, room: float) -> Memory:
    """`memory`, with what the scheduler adds to it. That never makes a step too large."""
    lowered = step.lowered
    loops = list(_unrolled(lowered.schedule, step.placement, lowered.homes, 0))
    if not loops:
        return memory
    waiting = max(beside + _waiting(loop, step.placement) for loop, beside in loops)
    early = min(beside for _, beside in loops) + _early([x for x, _ in loops], step, rates)
    more = min(
        max(waiting, early) - memory.activations - memory.temporaries, _LIMIT * room - memory.peak
    )
    return memory._replace(temporaries=memory.temporaries + round(max(more, 0)))


def _unrolled(
    schedule: Schedule, placement: Placement, homes: Homes, base: float
) -> Iterator[tuple[Fusion, float]]:
    """Each unrolled loop, with the bytes in use that are not its own operands or results."""
    for kernel, used, live in occupancy(schedule, placement, homes):
        if kernel.root.params.get("unrolled") and placement.trips(kernel.root) > 1:
            own = {*kernel.reads, *(() if "transpose(" in kernel.root.stack else kernel.writes)}
            yield kernel, base + min(used, sum(x.bytes for x in live if x.value not in own))
            continue
        for body in kernel.bodies:
            yield from _unrolled(body, placement, homes_of(kernel, body), base + used)


def _waiting(loop: Fusion, placement: Placement) -> float:
    """The bytes that all layers keep for the kernels that lead only to a sum of gradients."""
    (body,) = loop.bodies
    if any("rematted_computation" in kernel.root.stack for kernel in body.kernels):
        return 0  # What is recomputed is not kept waiting.
    needed = set(body.outputs[: loop.root.params["carry"]])
    late: set[Value] = set()  # what those kernels read
    for kernel in reversed(body.kernels):
        kinds = {x.kind for x in placement.transfers(kernel.root)}
        if needed.intersection(kernel.writes) or "all-gather" in kinds:
            needed.update(kernel.reads)
        elif kinds or late.intersection(kernel.writes):
            late = late.difference(kernel.writes).union(kernel.reads)
    return placement.trips(loop.root) * sum(placement.bytes(x) for x in late)


def _early(loops: list[Fusion], step: Step, rates: Rates) -> float:
    """The bytes of the gathers for which the layers have no compute left."""
    placement = step.placement
    size = gathering = summing = 0.0
    for loop in loops:
        for kernel in loop.bodies[0].kernels:
            for transfer in placement.transfers(kernel.root):
                seconds = placement.trips(loop.root) * rates.seconds(transfer, placement.mesh)
                if transfer.kind == "all-gather" and "gather_weight" in kernel.root.stack:
                    size += placement.trips(loop.root) * transfer.payload
                    gathering += seconds
                elif "weight_grad" in kernel.root.stack:
                    summing += seconds
    layers = replace(step, lowered=replace(step.lowered, schedule=Schedule([], loops, [])))
    busy = timing_of(layers, rates).busy
    left = max(busy["compute"] + busy["memory"] - summing, 0)
    return size * max(1 - left / gathering, 0) if gathering else 0
