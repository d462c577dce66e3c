"""`optimizer.offload`: the updater that keeps the optimizer's state in host memory."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from fp8train.config.schema import OptimizerConfig
from fp8train.errors import UsageError
from fp8train.models.stored import STACK, Parameter, Stored
from fp8train.optim.offload_pieces import Offloading, for_weights
from fp8train.optim.optimizer import (
    HeldState,
    ModelInfo,
    Updater,
    Weights,
    apply_gradients,
    first_state,
)
from fp8train.optim.registry import OPTIMIZERS, Build

_SHAPES = {"embedding": (2, 3), f"{STACK}a.kernel": (2, 4, 4), f"{STACK}b.kernel": (2, 4, 4)}
_MODEL = ModelInfo(
    {
        name: Parameter.of(name, x, (), Stored(inputs=1), "matrix" if len(x) > 2 else "table")
        for name, x in _SHAPES.items()
    }
)
# Of each step's gradients: a clip or a warm-up may act only on some.
_SIZES = (1, 1e-3, 1, 1e3, 1, 1e-6, 1, 30, 1, 1, 1e-2, 1)


class Offloaded(Updater):
    """Keeps the optimizer's state in host memory, and updates a piece of each weight at a time."""

    note = "its state lies in host memory"

    @classmethod
    def check(cls, config: OptimizerConfig) -> None:
        if not _works_in_pieces(config, OPTIMIZERS.find(config.name, "optimizer.name")):
            raise UsageError(
                f"optimizer.offload updates a piece of a weight at a time, and the optimizer "
                f"{config.name} needs more than that at once. Drop optimizer.offload."
            )

    def init(self, weights: Weights) -> HeldState:
        weights, state = super().init(weights)
        return weights, Offloading(self.weights).to_host(state)

    def update(self, held: HeldState, grads: Weights, finite: Any, **step: Any) -> HeldState:
        def one(weights: Weights, state: Any, grads: Weights) -> HeldState:
            updated = Updater.update(self, (weights, state), grads, finite, **step)
            return optax.tree.where(finite(), updated, (weights, state))

        with jax.named_scope("optimizer"):
            return Offloading(self.weights).update(one, *held, grads)

    def commit(self, finite: jax.Array, updated: HeldState, before: HeldState) -> HeldState:
        return updated  # Each piece was held back on its way.


@functools.cache
def _works_in_pieces(config: OptimizerConfig, build: Build) -> bool:
    """Try the optimizer once. `build` is only part of the cache's key."""
    try:
        return _keeps_weights_apart(config) and _keeps_pieces_apart(config)
    except (TypeError, ValueError, KeyError):  # It cannot even take some of the weights alone.
        return False


def _update(config: OptimizerConfig, weights: Weights, state: Any, grads: Weights) -> Any:
    return apply_gradients(config, weights, state, grads, grad_norm=1.0, rate=0.1, model=_MODEL)


def _keeps_weights_apart(config: OptimizerConfig) -> bool:
    """Return whether no weight can reach another's update, or the state that all share.

    It is read from the traced update, so it holds for every step and every value.
    """
    weights = {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in _SHAPES.items()}
    state = jax.eval_shape(lambda own: first_state(config, own, _MODEL), weights)
    shaped = for_weights(lambda name, x: x.shape == _SHAPES[name], state, weights)
    if any(x is False for x in jax.tree.leaves(shaped)):
        return False
    arguments = (weights, state, weights)
    named = jax.tree.leaves(for_weights(lambda name, _: name, arguments, weights))
    owners = [x if isinstance(x, str) else None for x in named]  # of each input, and each result
    jaxpr = jax.make_jaxpr(functools.partial(_update, config))(*arguments).jaxpr
    for own in (*weights, None):
        used = dce_jaxpr(jaxpr, [x == own for x in owners[: len(jaxpr.outvars)]])[1]
        if any(read and x not in (own, None) for x, read in zip(owners, used, strict=True)):
            return False
    return True


def _keeps_pieces_apart(config: OptimizerConfig) -> bool:
    """Return whether some steps on small random weights give the same, whole and in pieces."""
    rng = np.random.default_rng(0)
    weights = {n: rng.standard_normal(x, np.float32) for n, x in _SHAPES.items()}
    steps = [
        {n: size * rng.standard_normal(x, np.float32) for n, x in _SHAPES.items()}
        for size in _SIZES
    ]
    offloading = Offloading({name: jax.ShapeDtypeStruct(x, "f4") for name, x in _SHAPES.items()})

    @jax.jit
    def trained(weights: Weights, *steps: Weights) -> Weights:
        first = weights, first_state(config, weights, _MODEL)
        grads = jax.tree.map(lambda *each: jax.numpy.stack(each), *steps)
        return jax.lax.scan(lambda own, g: (_update(config, *own, g), None), first, grads)[0][0]

    whole = jax.device_get(trained(weights, *steps))
    for names, index in offloading.rounds():
        own = [offloading.pieces(x, names, index) for x in (weights, *steps)]
        apart, wanted = trained(*own), offloading.pieces(whole, names, index)
        if not all(np.allclose(apart[name], wanted[name], 1e-5, 1e-5) for name in names):
            return False
    return True
