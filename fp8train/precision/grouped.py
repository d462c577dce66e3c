"""The experts' matmul on one device: tiles of rows, each times the weight of its own expert.

It loops over the tiles with the dots of a plain `Matmul`, so it serves every recipe, and its work
follows the routed tokens and not the count of experts.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fp8train.numerics.observation import discount
from fp8train.precision.fused import Held
from fp8train.precision.matmul import Matmul, Residuals, backward, forward
from fp8train.precision.recipe import Role

Tiled = Float[Array, "tiles rows ..."]


class Tiles(NamedTuple):
    """What each tile of rows holds."""

    expert: Int[Array, "tiles"]
    filled: Float[Array, "tiles"]  # the share of its rows that are tokens. The rest are zeros.


def _of(expert: jax.Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, expert, keepdims=False), tree)


def _forward(spec: Matmul, x: Tiled, held: Held, tiles: Tiles) -> tuple[Tiled, Any]:
    def one(own: tuple[jax.Array, jax.Array]) -> Any:
        state, ready = _of(own[1], (held.state, held.ready))
        y, kept = forward(spec, spec.operand(own[0], Role.INPUT, state), None, state, ready)
        return y, (kept.x, kept.seen[0])

    y, inputs = jax.lax.map(one, (x, tiles.expert))
    return y, (inputs, held._replace(weight=None), tiles)


def _backward(spec: Matmul, kept: Any, g: Tiled) -> tuple[Tiled, Held, None]:
    inputs, held, tiles = kept
    weights, weights_seen = held.ready

    def one(sums: Any, own: Any) -> tuple[Any, jax.Array]:
        (xq, x_seen), g, (expert, filled) = own
        state, (wq, w_seen) = _of(expert, (held.state, held.ready))
        residuals = Residuals(xq, wq.over_columns(), state, [x_seen, w_seen])
        dx, dw, _, seen, _ = backward(spec, residuals, g)
        seen = None if seen is None else seen * discount(jnp.full(len(Role), filled))
        return jax.tree.map(lambda total, x: total.at[expert].add(x), sums, (dw, seen)), dx

    probe = None if weights_seen is None else jnp.zeros_like(held.probe)
    zeros = jnp.zeros(weights.values.shape, jnp.float32), probe
    (dw, seen), dx = jax.lax.scan(one, zeros, (inputs, g, tiles))
    if seen is not None:  # Each weight counts once, however many tiles it has met.
        seen = seen.at[:, Role.WEIGHT].set(jax.vmap(lambda x: spec.observed([x])[0])(weights_seen))
    return dx, Held(dw, None, seen, None), None  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_matmul(spec: Matmul, x: Tiled, held: Held, tiles: Tiles) -> Tiled:
    """Each tile of `x` times its expert's weight.

    The arrays of `held` have a leading axis of experts, and it has the weights `ready`.
    """
    return _forward(spec.forward_only(), x, held, tiles)[0]


grouped_matmul.defvjp(_forward, _backward)
