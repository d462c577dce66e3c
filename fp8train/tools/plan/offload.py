"""What `optimizer.offload` does to a step's memory and traffic. The step is traced without it."""

import jax

from fp8train.config.schema import Config
from fp8train.models.stored import STACK
from fp8train.optim.offload_pieces import IN_FLIGHT, MOST_PIECES
from fp8train.tools.plan.memory import Memory
from fp8train.tools.plan.tracing import TracedStep


def check(config: Config) -> None:
    """Refuse an offload for which the card's file has no rate."""
    config.hardware.check_plannable(offload=config.optimizer.offload)


def applied(config: Config, step: TracedStep, memory: Memory) -> tuple[Memory, float]:
    """Return the memory with any offload, and the bytes that cross the host's link in a step."""
    if not config.optimizer.offload:
        return memory, 0
    weights, size = step.state.weights, step.placement.bytes
    moved = step.bytes([x for x in jax.tree.leaves(step.state.optimizer) if x.shape])
    layer = sum(size(x) / x.shape[0] for name, x in weights.items() if name.startswith(STACK))
    tables = (size(x) / MOST_PIECES for name, x in weights.items() if not name.startswith(STACK))
    gradients = step.bytes(weights)
    updating = round(gradients + IN_FLIGHT * max(layer, *tables, 0) * moved / gradients)
    memory = memory._replace(optimizer=memory.optimizer - round(moved))
    if updating > memory.activations + memory.temporaries:  # The peak is then in the update.
        memory = memory._replace(activations=0, temporaries=updating)
    return memory, 2 * moved
