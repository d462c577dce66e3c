"""What `optimizer.offload` does to a step's memory and time. The step is traced without it."""

from dataclasses import replace

from fp8train.costs.rates import Rates
from fp8train.models.stored import STACK
from fp8train.optim.offload import IN_FLIGHT, MOST_PIECES
from fp8train.tools.plan.memory import Memory
from fp8train.tools.plan.timing import Timing
from fp8train.tools.plan.tracing import Step


def offloaded(step: Step, memory: Memory, timing: Timing, rates: Rates) -> tuple[Memory, Timing]:
    """The state leaves the device, and crosses the host's link twice a step, with no overlap."""
    size = step.placement.bytes
    moved, gradients = sum(map(size, step.moments)), sum(map(size, step.trained.values()))
    layer = sum(size(x) / x.shape[0] for name, x in step.trained.items() if name.startswith(STACK))
    tables = (size(x) / MOST_PIECES for n, x in step.trained.items() if not n.startswith(STACK))
    updating = round(gradients + IN_FLIGHT * max(layer, *tables, 0) * moved / gradients)
    memory = memory._replace(optimizer=memory.optimizer - round(moved))
    if updating > memory.activations + memory.temporaries:  # The peak is then in the update.
        memory = memory._replace(activations=0, temporaries=updating)
    seconds = 2 * moved / rates.host
    busy = timing.busy | {"interconnect": timing.busy["interconnect"] + seconds}
    timing = replace(timing, host_bytes=2 * moved, host_seconds=seconds, busy=busy)
    return memory, replace(timing, seconds=timing.seconds + seconds)
