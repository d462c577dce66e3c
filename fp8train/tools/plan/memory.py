"""Predicts a device's peak memory in a training step."""

from dataclasses import replace
from typing import NamedTuple

from fp8train.costs.fusion import Fusion, Schedule
from fp8train.costs.graph import Value
from fp8train.costs.liveness import Homes, homes_of, occupancy
from fp8train.costs.placement import Placement
from fp8train.costs.primitives import SCATTERS
from fp8train.tools.plan.relayout import relayout
from fp8train.tools.plan.tracing import Step


class Memory(NamedTuple):
    """One device's bytes at the step's peak, by what they hold."""

    weights: int
    optimizer: int  # with the scales
    activations: int  # what the forward pass keeps for the backward pass
    temporaries: int  # gradients, gathered weights, and one layer's work

    @property
    def peak(self) -> int:
        return sum(self)


def memory_of(step: Step) -> Memory:
    lowered, placement = step.lowered, step.placement
    weights, optimizer, resident = (
        sum(map(placement.bytes, values))
        for values in (step.weights, step.optimizer, lowered.resident)
    )
    # Under scalify, compiles show the table cleared late, during the head's reduce-scatter.
    schedule = lowered.schedule if step.scalified else _early_zeros(lowered.schedule, placement)
    used, kept = _peak(schedule, placement, lowered.homes)
    others = resident - weights - optimizer + used - kept
    return Memory(*map(round, (weights, optimizer, kept, others)))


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
