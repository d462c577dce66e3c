"""`fp8train.Linear` in your own NNX model: a small MLP learns a sine in FP8."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import fp8train


class MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.up = fp8train.Linear(4, 256, use_bias=True, rngs=rngs)
        self.down = fp8train.Linear(256, 4, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.gelu(self.up(x)))


def squared_error(model: MLP, x: jax.Array) -> jax.Array:
    return jnp.mean((model(x).astype(jnp.float32) - jnp.sin(x)) ** 2)


@nnx.jit
def step(model: MLP, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
    loss, grads, observations = fp8train.value_and_grad(squared_error)(model, x)
    optimizer.update(model, grads)
    fp8train.update_scales(model, observations)
    return loss


rngs = nnx.Rngs(0)
model = MLP(rngs)
optimizer = nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)
for number in range(301):
    loss = step(model, optimizer, rngs.normal((128, 4)))
    if number % 100 == 0:
        print(f"step {number:3}  loss {loss:.4f}")
print("scales of input, weight and gradient:", model.up.scale_state()["scale"])
