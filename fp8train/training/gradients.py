"""A batch's gradients, accumulated over its microbatches."""

import jax
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from fp8train.models.packed import scored_share
from fp8train.models.skeleton import Arrays, Skeleton, named
from fp8train.parallel.layout import constrain
from fp8train.precision.scales import Observations, linears, value_and_grad
from fp8train.precision.stacks import prepare_weights

Batch = Int[Array, "microbatches rows length"]


def gradients(
    skeleton: Skeleton, weights: Arrays, scales: Arrays, batch: Batch, *, probing: bool
) -> tuple[Float[Array, ""], Arrays, Observations]:
    """The mean loss, its gradients in the weights' shards, and the summed observations."""
    # Each target weighs the same, whichever microbatch it is in.
    parts = len(batch) * (scored_share(batch) if skeleton.packed else 1)
    ready = {}
    if len(batch) > 1:  # Each weight is quantized once a step, not once a microbatch.
        layers = linears(skeleton.assemble(weights, scales, probing=probing))
        with jax.named_scope("weight_casts"):
            ready = {name: prepare_weights(layer) for name, layer in layers.items()}

    def microbatch(rows: jax.Array) -> tuple[jax.Array, Arrays, Observations]:
        model = skeleton.assemble(weights, scales, probing=probing)
        for name, layer in linears(model).items():
            layer.ready = nnx.data(ready.get(name))
        # Dividing first keeps the gradients' size, and so their scales, free of `accumulate`.
        share = value_and_grad(lambda model: model.loss(rows, 1 / parts))
        loss, found, observations = share(model)
        grads = named(found, nnx.Param)
        return loss, {n: constrain(grads[n], skeleton.weight_axes[n]) for n in grads}, observations

    if len(batch) == 1:
        return microbatch(batch[0])
    traced_once = jax.jit(microbatch)
    zeros = optax.tree.zeros_like(traced_once.eval_shape(batch[0]))
    add = jax.named_scope("accumulation")(optax.tree.add)
    return jax.lax.scan(lambda total, rows: (add(total, traced_once(rows)), None), zeros, batch)[0]
