"""A batch's gradients, accumulated over its microbatches."""

import jax
import optax
from flax import nnx
from jaxtyping import Array, Int

from fp8train.models.skeleton import Skeleton, named
from fp8train.models.stored import Arrays
from fp8train.parallel.layout import constrain
from fp8train.precision.scales import Observations, linears, value_and_grad
from fp8train.precision.stacks import prepare_weights

Batch = Int[Array, "microbatches rows length"]


def gradients(
    skeleton: Skeleton, weights: Arrays, scales: Arrays, batch: Batch, **how: bool
) -> tuple[Arrays, Arrays, Observations]:
    """The mean loss's terms, its gradients in the weights' shards, and the summed observations.

    `weights` holds any frozen ones too. `how` is the kind of pass, as `Skeleton.assemble` takes it.
    """
    # Each target weighs the same, whichever microbatch it is in.
    parts = len(batch) * skeleton.model.scored_share(batch)
    ready = {}
    if len(batch) > 1:  # Each weight is quantized once a step, not once a microbatch.
        layers = linears(skeleton.assemble(weights, scales, None, **how))
        with jax.named_scope("weight_casts"):
            ready = {
                name: prepare_weights(layer) for name, layer in layers.items() if not layer.frozen
            }

    def microbatch(rows: jax.Array) -> tuple[Arrays, Arrays, Observations]:
        model = skeleton.assemble(weights, scales, ready, **how)
        # Dividing first keeps the gradients' size, and so their scales, free of `accumulate`.
        share = value_and_grad(lambda model: model.loss(rows, 1 / parts), has_aux=True)
        (_, terms), found, observations = share(model)
        grads = named(found, nnx.Param)
        return (
            terms,
            {n: constrain(grads[n], skeleton.parameters[n].axes) for n in grads},
            observations,
        )

    if len(batch) == 1:
        return microbatch(batch[0])
    traced_once = jax.jit(microbatch)
    zeros = optax.tree.zeros_like(traced_once.eval_shape(batch[0]))
    add = jax.named_scope("accumulation")(optax.tree.add)
    return jax.lax.scan(lambda total, rows: (add(total, traced_once(rows)), None), zeros, batch)[0]
