"""Tells whether an optimizer gives the same results under `optimizer.offload`."""

import functools
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from fp8train.config.schema import OptimizerConfig
from fp8train.errors import UsageError
from fp8train.models.stored import STACK, Parameter, Stored
from fp8train.optim.offload import Offloading, for_weights
from fp8train.optim.optimizer import Model, Weights, apply_gradients, transformation
from fp8train.precision.recipe import Recipe

_SHAPES = {"embedding": (2, 3), f"{STACK}a.kernel": (2, 4, 4), f"{STACK}b.kernel": (2, 4, 4)}
# Of each step's gradients: a clip or a warm-up may act only on some.
_SIZES = (1, 1e-3, 1, 1e3, 1, 1e-6, 1, 30, 1, 1, 1e-2, 1)


def check_offload(config: OptimizerConfig, recipe: Recipe) -> None:
    """Refuse a recipe that holds the state its own way, or an optimizer that needs it whole."""
    if not config.offload:
        return
    if type(recipe).hold is not Recipe.hold or type(recipe).wrap is not Recipe.wrap:
        raise UsageError(
            f"optimizer.offload does not work under {recipe.name}, which holds the optimizer's "
            "state in a form of its own. Drop one of the two."
        )
    try:
        works = _keeps_weights_apart(config) and _keeps_pieces_apart(config)
    except (TypeError, ValueError, KeyError):  # It cannot even take some of the weights alone.
        works = False
    if not works:
        raise UsageError(
            f"optimizer.offload updates a piece of a weight at a time, and the optimizer "
            f"{config.name} needs more than that at once. Drop optimizer.offload."
        )


def _update(config: OptimizerConfig, weights: Weights, state: Any, grads: Weights) -> Any:
    model = Model({n: Parameter.of(n, x, stored=Stored(inputs=1)) for n, x in _SHAPES.items()})
    return apply_gradients(config, weights, state, grads, grad_norm=1.0, rate=0.1, model=model)


def _keeps_weights_apart(config: OptimizerConfig) -> bool:
    """Whether nothing of one weight can reach another's update, or the state that all share.

    It is read from the traced update, so it holds for every step and every value.
    """
    weights = {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in _SHAPES.items()}
    state = jax.eval_shape(transformation(config).init, weights)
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
    """Whether some steps on small random weights give the same, taken whole and in pieces."""
    rng = np.random.default_rng(0)
    weights = {n: rng.standard_normal(x, np.float32) for n, x in _SHAPES.items()}
    steps = [
        {n: size * rng.standard_normal(x, np.float32) for n, x in _SHAPES.items()}
        for size in _SIZES
    ]
    offloading = Offloading({name: jax.ShapeDtypeStruct(x, "f4") for name, x in _SHAPES.items()})

    @jax.jit
    def trained(weights: Weights, *steps: Weights) -> Weights:
        first = weights, transformation(config).init(weights)
        grads = jax.tree.map(lambda *each: jax.numpy.stack(each), *steps)
        return jax.lax.scan(lambda own, g: (_update(config, *own, g), None), first, grads)[0][0]

    whole = jax.device_get(trained(weights, *steps))
    for names, index in offloading.rounds():
        own = [offloading.pieces(x, names, index) for x in (weights, *steps)]
        apart, wanted = trained(*own), offloading.pieces(whole, names, index)
        if not all(np.allclose(apart[name], wanted[name], 1e-5, 1e-5) for name in names):
            return False
    return True
