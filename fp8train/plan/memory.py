"""A device's memory at the step's fullest moment."""

from typing import NamedTuple

from fp8train.analysis.roofline.fusion import Schedule
from fp8train.analysis.roofline.graph import Value
from fp8train.analysis.roofline.liveness import Homes, homes_of, occupancy
from fp8train.analysis.roofline.placement import Placement
from fp8train.plan.tracing import Step

USABLE = 0.95
"""Of a card's memory. The CUDA context and NCCL's buffers lie outside what JAX may take."""


class Memory(NamedTuple):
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
    used, kept = _peak(lowered.schedule, placement, lowered.homes)
    others = resident - weights - optimizer + used - kept
    return Memory(*map(round, (weights, optimizer, kept, others)))


def _peak(schedule: Schedule, placement: Placement, homes: Homes) -> tuple[float, float]:
    """The most bytes in use, and how many of them are activations."""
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
        if used + more > best[0]:
            best = used + more, kept + sum(x.bytes for x in live if x.value in activations)
    return best
