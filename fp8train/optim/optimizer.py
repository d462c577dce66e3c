"""Applies the config's optimizer, and holds its state and the weights between steps."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fp8train.config.schema import OptimizerConfig
from fp8train.kernels.lowering import Lowering
from fp8train.models.stored import Parameter
from fp8train.optim.registry import OPTIMIZERS
from fp8train.optim.roles import describing
from fp8train.precision.recipe import Recipe
from fp8train.scaled.ops import cast_tree

Weights = dict[str, Any]


class ModelInfo(NamedTuple):
    """What an optimizer is told of the weights, if its `update` has an argument `model`."""

    parameters: Mapping[str, Parameter]
    dtype: str = "float32"  # for any matmuls of its own
    lowering: Lowering = Lowering.CPU


def transformation(config: OptimizerConfig, rate: Any = 0.0) -> optax.GradientTransformation:
    """Build the config's optimizer for one step, with a schedule that always gives `rate`.

    An optimizer's own count stands still over a skipped step, and the run's rate must not.
    """
    return OPTIMIZERS.find(config.name, "optimizer.name")(config, lambda count: rate)


def first_state(config: OptimizerConfig, weights: Weights, model: ModelInfo) -> Any:
    """Return the optimizer's state before step 1."""
    with describing(model.parameters):
        return transformation(config).init(weights)


def state_copies(config: OptimizerConfig) -> int:
    """Return how many whole float32 copies of a projection the optimizer's state amounts to."""
    weight = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    model = ModelInfo({"kernel": Parameter.of("kernel", weight.shape, role="matrix")})
    state = jax.eval_shape(lambda x: first_state(config, {"kernel": x}, model), weight)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) // (4 * weight.size)


def clip_factor(config: OptimizerConfig, grad_norm: Any) -> Any:
    """Return what clipping multiplies the gradients by."""
    return config.clip_norm / jnp.maximum(grad_norm, config.clip_norm) if config.clip_norm else 1


@jax.named_scope("optimizer")
def apply_gradients(
    config: OptimizerConfig,
    weights: Weights,
    state: Any,
    grads: Weights,
    *,
    grad_norm: Any,
    rate: Any,
    model: ModelInfo,
) -> tuple[Weights, Any]:
    """Clip the gradients, and update the weights in float32. Returns them and the next state."""
    weights, grads = cast_tree((weights, grads), jnp.float32)
    optimizer = transformation(config, rate)
    first = jax.eval_shape(lambda own: first_state(config, own, model), weights)
    if config.clip_norm is not None:
        grads = optax.tree.scale(clip_factor(config, grad_norm), grads)
    told = {"model": model} if "model" in inspect.signature(optimizer.update).parameters else {}
    with describing(model.parameters):
        state = optax.tree.cast_like(state, first)
        updates, state = optimizer.update(grads, state, weights, **told)
    return jax.tree.map(jnp.add, weights, updates), optax.tree.cast_like(state, first)


HeldState = tuple[Weights, Any]
"""The weights and the optimizer's state, in the form that they have between steps."""


@dataclass
class Updater:
    """Keeps the weights and the optimizer's state on the devices, as the recipe holds them."""

    config: OptimizerConfig
    recipe: Recipe
    model: ModelInfo
    weights: Mapping[str, jax.ShapeDtypeStruct]  # with their shardings
    note: ClassVar[str | None] = None  # for the run's first lines

    @classmethod
    def check(cls, config: OptimizerConfig) -> None:
        """Refuse an optimizer that would give other results under this updater."""

    @classmethod
    def weight_dtype(cls, parameter: Parameter) -> str:
        """Return the type in which the model gets a weight, and gives its gradient."""
        return "float32"

    def init(self, weights: Weights) -> HeldState:
        """Return float32 `weights` as they are held, with the optimizer's first state."""
        state = first_state(self.config, weights, self.model)
        return self.recipe.wrap(self.recipe.hold)(weights, state)

    def received(self, grads: Weights) -> Weights:
        """Return the step's gradients as `norm` and `update` take them."""
        return grads

    def norm(self, grads: Weights) -> jax.Array:
        """Return the norm of all gradients together."""
        return optax.tree.norm(cast_tree(grads, jnp.float32))

    def update(
        self, held: HeldState, grads: Weights, finite: Any, *, draw: jax.Array, **step: Any
    ) -> HeldState:
        """Apply the gradients, inside `recipe.wrap`. `step` has their `grad_norm`, and the `rate`.

        `finite()` tells whether the step counts, for an updater that cannot wait for `commit`.
        `draw` is a uint32 that differs from step to step, for one that rounds at random.
        """
        updated = apply_gradients(self.config, *held, grads, model=self.model, **step)
        return self.recipe.hold(*updated)

    def commit(self, finite: jax.Array, updated: HeldState, before: HeldState) -> HeldState:
        """Return what `update` gave if the step was `finite`, and otherwise what was there."""
        return optax.tree.where(finite, updated, before)
