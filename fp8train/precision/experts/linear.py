"""A projection that every expert of a layer has, with scales for each."""

from typing import Any

import jax
import jax.numpy as jnp

from fp8train.numerics.observation import summarize
from fp8train.parallel.layout import constrain
from fp8train.precision.experts.exchange import Projection
from fp8train.precision.experts.grouped import GroupedMatmul
from fp8train.precision.linear import Linear
from fp8train.precision.matmul import Prepared
from fp8train.precision.recipe import Recipe


class ExpertLinear(Linear):
    """A `Linear` that is made under `vmap`: the last axis of its stack is that of the experts."""

    def matmul(self, recipe: Recipe | None = None) -> GroupedMatmul:
        return GroupedMatmul(recipe or self.recipe, self.backend, 1, self.axes, frozen=self.frozen)

    def projection(self) -> Projection:
        """Its arrays for `expert_mlp`."""
        adapters: Any = self.adapters
        return Projection(self.held(None), None if adapters is None else adapters.matrices())

    def prepare_weight(self) -> Prepared:
        prepare: Any = self.matmul().of_one_expert.weight_operand
        for _ in self._stack:
            prepare = jax.vmap(prepare)
        operand, seen = prepare(*jax.lax.stop_gradient(self.held(None)[:2]))

        # The scales are few, so they are gathered now, and not by each layer of each microbatch.
        def gathered(x: jax.Array) -> jax.Array:
            return constrain(x, ("experts", *[None] * (x.ndim - len(self._stack))))

        scales, seen = jax.tree.map(gathered, (operand.scale_inv, seen))
        return operand._replace(scale_inv=scales), seen

    def update(self, observations: jax.Array) -> None:
        """An expert that got no token takes what all of its layer saw, so its scales stay sound."""
        idle = summarize(observations).amax[..., None] == 0
        super().update(jnp.where(idle, observations.sum(-3, keepdims=True), observations))

    @property
    def _layers(self) -> tuple[int, ...]:
        return self._stack[:-1]
