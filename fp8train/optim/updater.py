"""`Updater`: where, and in what type, the weights and the optimizer's state lie between steps."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from fp8train.config.schema import OptimizerConfig
from fp8train.optim.optimizer import Model, Weights, apply_gradients, first_state
from fp8train.precision.recipe import Recipe

Held = tuple[Weights, Any]
"""The weights and the optimizer's state, in the form that they have between steps."""


class Updater:
    """Keeps both on the devices, as the recipe holds them. `weights` has their sharded shapes."""

    note: str | None = None  # for the run's first lines

    def __init__(
        self,
        config: OptimizerConfig,
        recipe: Recipe,
        model: Model,
        weights: Mapping[str, jax.ShapeDtypeStruct],
    ) -> None:
        self.config, self.recipe, self.model, self.weights = config, recipe, model, weights

    @classmethod
    def check(cls, config: OptimizerConfig) -> None:
        """Refuse an optimizer that would give other results under this updater."""

    def init(self, weights: Weights) -> Held:
        """Return float32 `weights` as they are held, with the optimizer's first state."""
        state = first_state(self.config, weights, self.model)
        return self.recipe.wrap(self.recipe.hold)(weights, state)

    def update(self, held: Held, grads: Weights, finite: Any, **step: Any) -> Held:
        """Apply the gradients, inside `recipe.wrap`. `step` has their `grad_norm`, and the `rate`.

        `finite()` tells whether the step counts, for an updater that cannot wait for `commit`.
        """
        return self.recipe.hold(
            *apply_gradients(self.config, *held, grads, model=self.model, **step)
        )

    def commit(self, finite: jax.Array, updated: Held, before: Held) -> Held:
        """Return what `update` gave if the step was `finite`, and otherwise what was there."""
        return optax.tree.where(finite, updated, before)
