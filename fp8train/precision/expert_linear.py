"""A projection that every expert of a layer has, with scales for each."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from fp8train.numerics.observation import summarize
from fp8train.parallel.layout import constrain
from fp8train.precision.fused import Held
from fp8train.precision.linear import Linear
from fp8train.precision.matmul import Matmul, MatmulAxes


class ExpertLinear(Linear):
    """A `Linear` that is made under `vmap`: the last axis of its stack is that of the experts."""

    def gathered(self) -> Held:
        """Its arrays for `grouped_matmul`. The weights cross the mesh already quantized."""
        operand, seen = self.ready or self.prepare_weight()
        with jax.named_scope("gather_weight"):
            operand = operand.map(lambda x: constrain(constrain(x, self.axes.weight), ()))
        return self.held(None)._replace(ready=(operand, seen))

    def local_matmul(self) -> Matmul:
        """How one device multiplies one tile."""
        return replace(self.matmul(), axes=MatmulAxes())

    def update(self, observations: jax.Array) -> None:
        """An expert that got no token takes what all of its layer saw, so its scales stay sound."""
        idle = summarize(observations).amax[..., None] == 0
        super().update(jnp.where(idle, observations.sum(-3, keepdims=True), observations))

    @property
    def _layers(self) -> tuple[int, ...]:
        return self._stack[:-1]
