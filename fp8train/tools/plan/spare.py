"""The spare memory that XLA's scheduler spends, among unrolled layers, on gathering weights early.

It works back from a step's end, so the gradients' sums are hidden first. The gathers get what
compute is left, and those that get none come before all layers.
"""

from collections.abc import Iterator
from dataclasses import replace

from fp8train.costs.fusion import Fusion, Schedule
from fp8train.costs.rates import Rates
from fp8train.parallel.compiler import JOINED_GATHER_BYTES
from fp8train.tools.plan.memory import Memory
from fp8train.tools.plan.timing import timing_of
from fp8train.tools.plan.tracing import Step

_LIMIT = 0.95  # of the room, as `xla_gpu_memory_limit_slop_factor` has it
_IN_FLIGHT = 2 * JOINED_GATHER_BYTES  # one gather that is being used, and the next


def with_spare(step: Step, memory: Memory, rates: Rates, room: float) -> Memory:
    """`memory`, with what the scheduler adds to it. That never makes a step too large."""
    placement, loops = step.placement, list(_unrolled(step.lowered.schedule))
    size = gathering = summing = 0.0
    in_flight = _IN_FLIGHT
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
    more = max(min(more, _LIMIT * room - memory.peak), 0)
    return memory._replace(temporaries=memory.temporaries + round(more))


def _unrolled(schedule: Schedule) -> Iterator[Fusion]:
    for kernel in schedule.kernels:
        if kernel.root.params.get("unrolled"):
            yield kernel
        else:
            for body in kernel.bodies:
                yield from _unrolled(body)
