"""Predicts the memory and the time of GRPO's sampler, from the bytes that each token reads."""

import math

from fp8train.config.schema import Config
from fp8train.costs.rates import Rates
from fp8train.tools.plan.memory import Memory
from fp8train.tools.plan.tracing import TracedStep
from fp8train.training.drivers.sampler import held, slots_for
from fp8train.training.objectives.grpo import GRPO


def applied(config: Config, step: TracedStep, memory: Memory) -> tuple[Memory, float]:
    """Return the memory with any sampler, and its seconds in a step if no answer ends early."""
    objective, skeleton = step.program.objective, step.program.skeleton
    if not isinstance(objective, GRPO):
        return memory, 0
    assert config.mesh_shape
    mesh, model = config.mesh_shape.axes, objective.blueprint.config

    wide = 4 if objective.recipe.dtype == "float32" else 2
    weights = read = 0.0
    for name, x in (skeleton.parameters | skeleton.frozen).items():
        site = skeleton.sites.get(name.removesuffix(".kernel"))
        narrow = site and all(m.native and not m.recipe.tiled for m in site.matmuls)
        size = held(x.shape, x.axes, mesh) * (
            1 if narrow else wide if site or x.role == "table" else 4
        )
        weights += size
        read += size * (name != "embedding" or model.tie_embeddings)
    slots, caches = slots_for(config, skeleton, mesh)
    # A frozen base is lent, and so is not held beside the sampler's weights.
    scratch = caches / model.layers  # In compiles, attention takes about one layer's cache.
    needed = round(max(weights - step.bytes(step.state.base), 0) + caches + scratch)
    if needed > memory.activations + memory.temporaries:
        memory = memory._replace(activations=0, temporaries=needed)
    tokens = objective.max_tokens * math.ceil(config.batch_size / slots)
    return memory, tokens * (read + caches) / Rates(config.hardware).memory
