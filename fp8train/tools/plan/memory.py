"""Predicts a device's peak memory in a training step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fp8train.costs.fusion import Fusion, Schedule
from fp8train.costs.graph import Value
from fp8train.costs.liveness import Homes, homes_of, occupancy
from fp8train.costs.placement import Placement
from fp8train.costs.primitives import SCATTERS
from fp8train.costs.rates import Rates
from fp8train.parallel.compiler import JOINED_GATHER_BYTES
from fp8train.tools.plan.relayout import relayout
from fp8train.tools.plan.timing import timing_of
from fp8train.tools.plan.tracing import TracedStep

_SCHEDULERS_LIMIT = 0.95  # of the usable memory, as `xla_gpu_memory_limit_slop_factor` has it


class Memory(NamedTuple):
    """One device's bytes at the step's peak, by what they hold."""

    weights: int
    optimizer: int  # with the scales
    activations: int  # what the forward pass keeps for the backward pass
    temporaries: int  # gradients, gathered weights, and one layer's work

    @property
    def peak(self) -> int:
        return sum(self)


def memory_of(step: TracedStep) -> Memory:
    """Return the memory that the step needs, before XLA spends what is spare."""
    lowered, placement, state = step.lowered, step.placement, step.state
    weights = step.bytes([state.weights, state.base])
    optimizer = step.bytes(state._replace(weights={}, base={}))
    schedule = lowered.schedule
    if not step.program.recipe.wraps_step:  # If a recipe wraps the step, XLA clears tables late.
        schedule = _early_zeros(schedule, placement)
    used, kept = _peak(schedule, placement, lowered.homes)
    others = step.bytes(lowered.resident) - weights - optimizer + used - kept
    return Memory(*map(round, (weights, optimizer, kept, others)))


def with_prefetch(step: TracedStep, memory: Memory, rates: Rates, usable: float) -> Memory:
    """Add the spare memory that XLA spends, among unrolled layers, on gathering weights early.

    Its scheduler works back from a step's end, so the gradients' sums are hidden first. The
    gathers get what compute is left, and those that get none come before all layers. It never
    makes a step too large.
    """
    placement, loops = step.placement, list(_unrolled(step.lowered.schedule))
    size = gathering = summing = 0.0
    in_flight = 2 * JOINED_GATHER_BYTES  # one gather that is being used, and the next
    for loop in loops:
        trips = placement.trips(loop.root)
        for node in (kernel.root for kernel in loop.bodies[0].kernels):
            for transfer in placement.transfers(node):
                seconds = trips * rates.seconds(transfer, placement.mesh)
                summing += seconds * ("weight_grad" in node.stack)
                in_flight *= "gather_input" not in node.stack  # Then they wait their turn.
                if "gather_weight" in node.stack:
                    size, gathering = size + trips * transfer.payload, gathering + seconds
    if not size:
        return memory
    layers = replace(step, lowered=replace(step.lowered, schedule=Schedule([], loops, [])))
    busy = timing_of(layers, rates).busy
    early = size * (1 - max(busy["compute"] + busy["memory"] - summing, 0) / gathering)
    more = max(early - memory.activations - memory.temporaries, min(in_flight, size / 4))
    more = max(min(more, _SCHEDULERS_LIMIT * usable - memory.peak), 0)
    return memory._replace(temporaries=memory.temporaries + round(more))


def _unrolled(schedule: Schedule) -> Iterator[Fusion]:
    for kernel in schedule.kernels:
        if kernel.root.params.get("unrolled"):
            yield kernel
        else:
            for body in kernel.bodies:
                yield from _unrolled(body)


def _peak(schedule: Schedule, placement: Placement, homes: Homes) -> tuple[float, float]:
    """Return the most bytes in use at one time, and how many of them are activations."""
    forward: set[Value] = set()
    backward: set[Value] = set()
    for kernel in schedule.kernels:
        if "transpose(" in kernel.root.stack:
            backward.update(kernel.reads)
        elif "jvp(" in kernel.root.stack:
            forward.update(kernel.writes)
    activations, best = forward & backward, (0.0, 0.0)
    for kernel, used, live in occupancy(schedule, placement, homes):
        inside = (_peak(body, placement, homes_of(kernel, body)) for body in kernel.bodies)
        more, kept = max(inside, default=(0.0, 0.0))
        more += relayout(kernel.root, placement).scratch
        if used + more > best[0]:
            best = used + more, kept + sum(x.bytes for x in live if x.value in activations)
    return best


def _early_zeros(schedule: Schedule, placement: Placement) -> Schedule:
    """Move the zeroing of each scatter's table up to the last gather before it, as XLA does.

    The embedding's gradient is such a table. With no tensor parallelism that gather is the head's,
    so the table, or a device's columns of it, waits beside the logits.
    """
    scatters = (kernel for kernel in schedule.kernels if kernel.root.name in SCATTERS)
    tables = {value for kernel in scatters for value in kernel.reads}
    kernels: list[Fusion] = []
    gather = None
    for kernel in schedule.kernels:
        if any(x.kind == "all-gather" for x in placement.transfers(kernel.root)):
            gather = len(kernels)
        clears = all(x.literal for x in kernel.reads) and tables.intersection(kernel.writes)
        bodies = [_early_zeros(body, placement) for body in kernel.bodies]
        at = gather if clears and gather is not None else len(kernels)
        kernels.insert(at, replace(kernel, bodies=bodies) if bodies else kernel)
    return replace(schedule, kernels=kernels)
