"""Carrying observations out of the backward pass, and updating the scales from them."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from fp8train.precision.linear import Linear, Probe
from fp8train.precision.recipe import DRAW

WRAPPED = "wrapped"
"""The attribute in which a wrapper keeps its `Linear`. It is no part of any name."""

Observations = dict[str, jax.Array]
"""Each `Linear`'s observations, under its path in the model. They may be added up."""


def linears(model: nnx.Module) -> dict[str, Linear]:
    """Return the model's `Linear` layers under their paths. A shared layer appears once."""
    found = nnx.iter_graph(model)
    return {dotted(path): layer for path, layer in found if isinstance(layer, Linear)}


def replace_linear(model: nnx.Module, path: str, layer: nnx.Module) -> None:
    """Put `layer` in place of the `Linear` that `linears` gives under `path`."""
    *owners, name = path.split(".")
    owner: Any = model
    for key in owners:
        owner = owner[int(key)] if key.isdecimal() else getattr(owner, key)
    setattr(owner, name, layer)


def value_and_grad(
    loss: Callable[..., Any], *, has_aux: bool = False
) -> Callable[..., tuple[Any, nnx.State, Observations]]:
    """As `nnx.value_and_grad` for `loss(model, ...)`, with the observations as a third result.

    The gradients are those of the `nnx.Param`s alone. To accumulate over microbatches, add the
    observations up, as you do the gradients, and call `update_scales` once.

    >>> import jax.numpy as jnp
    >>> layer = Linear(4, 4, rngs=nnx.Rngs(0))
    >>> loss = lambda layer, x: layer(x).astype(jnp.float32).sum()
    >>> value, grads, observations = value_and_grad(loss)(layer, jnp.full((2, 4), 7.0))
    >>> update_scales(layer, observations)
    >>> float(layer.scale_state()["scale"][0])  # E4M3's 448 over the input's amax
    64.0
    """
    wrt = nnx.DiffState(0, nnx.Any(nnx.Param, Probe))
    differentiated = nnx.value_and_grad(loss, argnums=wrt, has_aux=has_aux)

    def call(model: nnx.Module, *args: Any) -> tuple[Any, nnx.State, Observations]:
        value, gradients = differentiated(model, *args)
        probes, grads = nnx.split_state(gradients, Probe, ...)
        found = nnx.to_flat_state(probes)
        return value, grads, {dotted(path[:-1]): probe[...] for path, probe in found}

    return call


def update_scales(model: nnx.Module, observations: Observations) -> None:
    """Update, in place, the scales of each `Linear` in `model`. Call it once a step."""
    layers = linears(model)
    for name, seen in observations.items():
        layer = layers[name]
        new = layer.recipe.update(layer.scale_state(), layer.matmul().for_update(seen))
        for key, x in new.items():
            layer.scales[key][...] = x


def with_draws(scales: dict[str, jax.Array], seed: int, step: jax.Array) -> dict[str, jax.Array]:
    """Return a model's scale state, with each `DRAW` set for this step."""

    def draw(name: str) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
        numbers = jax.random.randint(jax.random.fold_in(key, step), scales[name].shape, 0, 2**24)
        return numbers.astype("float32")

    return scales | {name: draw(name) for name in scales if name.endswith(f".{DRAW}")}


def dotted(path: tuple[Any, ...]) -> str:
    """Join a path in a model into a name, such as "layers.mlp.down"."""
    return ".".join(str(key) for key in path if key != WRAPPED)
