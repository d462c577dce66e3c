"""A batch's gradients, accumulated over its microbatches."""

from typing import Any

import jax
import optax

from fp8train.models.skeleton import Skeleton
from fp8train.models.stored import Arrays
from fp8train.parallel.layout import constrain
from fp8train.precision.scales import Observations
from fp8train.training.objective import Objective

Batch = Any
"""The pytree that an objective makes of a step's rows. Its arrays are microbatches x rows x ..."""


def gradients(
    objective: Objective,
    skeleton: Skeleton,
    weights: Arrays,
    scales: Arrays,
    batch: Batch,
    **how: bool,
) -> tuple[Arrays, Arrays, Observations]:
    """Return the loss's metrics, its gradients in the weights' shards, and the summed observations.

    `weights` holds any frozen ones too. `how` is the kind of pass, as `Skeleton.assemble` takes it.
    """
    count, quantized = len(jax.tree.leaves(batch)[0]), []
    # Each target weighs the same, whichever microbatch it is in. Dividing before the backward pass
    # keeps the gradients' size, and so their scales, free of `accumulate`.
    share = 1 / (count * objective.scored_share(batch))
    if count > 1:  # Each weight is quantized once a step, not once a microbatch.
        with jax.named_scope("weight_casts"):
            quantized = skeleton.quantized(weights, scales, **how)

    def microbatch(own: Batch) -> tuple[Arrays, Arrays, Observations]:
        def loss(trained: Arrays, probes: Observations) -> Any:
            model = skeleton.assemble(weights | trained, scales, probes, quantized, **how)
            return objective.whole_loss(model, own, share, weights)

        trained = {name: weights[name] for name in skeleton.parameters}
        (grads, seen), terms = jax.grad(loss, (0, 1), has_aux=True)(trained, skeleton.probes())
        return terms, {n: constrain(x, skeleton.parameters[n].axes) for n, x in grads.items()}, seen

    first = jax.tree.map(lambda x: x[0], batch)
    if count == 1:
        return microbatch(first)
    traced_once = jax.jit(microbatch)
    zeros = optax.tree.zeros_like(traced_once.eval_shape(first))
    add = jax.named_scope("accumulation")(optax.tree.add)
    return jax.lax.scan(lambda total, own: (add(total, traced_once(own)), None), zeros, batch)[0]
