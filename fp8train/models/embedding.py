"""The lookup of each token's row in a sharded table."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fp8train.parallel.layout import constrain
from fp8train.parallel.manual import mesh_axes_of, per_shard, shard_shape, spec_of

Table = Float[Array, "vocab width"]
Tokens = Int[Array, "batch seq"]
_ROWS, _STORED = ("batch", None, None), ("vocab", "hidden")


def embed(table: Table, tokens: Tokens, dtype: Any) -> Float[Array, "batch seq width"]:
    """Look up the tokens' rows. They cross the mesh in `dtype`; the table's gradient is float32."""
    return _embed(dtype, table.astype(jnp.float32), tokens)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _embed(dtype: Any, table: Table, tokens: Tokens) -> Array:
    return look_up(constrain(table.astype(dtype), _STORED), tokens)


def look_up(table: Table, tokens: Tokens) -> Array:
    """The tokens' rows, in the table's own type.

    A device's tokens are fewer than the table's rows, as a rule. So where it can, each device looks
    up its own columns for the tokens of all, and the rows cross the mesh in place of the table.
    """
    vocab, hidden = (jax.tree.leaves(axes) for axes in spec_of(table.shape, _STORED))
    batch = mesh_axes_of(tokens.shape, _ROWS[:2])
    few = math.prod(shard_shape(tokens.shape, _ROWS[:2])) < len(table)
    if vocab or not (few and hidden and set(hidden) <= set(batch)):
        return constrain(constrain(table, ("vocab", None))[tokens], _ROWS)

    def local(columns: Array, own: Array) -> tuple[Array]:
        rows = columns[jax.lax.all_gather(own, tuple(hidden))]
        found = jax.lax.all_to_all(rows, tuple(hidden), 0, 0)
        return (jax.lax.collapse(jnp.moveaxis(found, 0, 2), 2),)

    arguments = [(table, _STORED), (tokens, _ROWS[:2])]
    return per_shard(local, arguments, [((*tokens.shape, table.shape[1]), _ROWS)])[0]


def _backward(_: Any, kept: tuple[Table, Tokens], g: Array) -> tuple[Table, None]:
    table, tokens = kept
    pullback = jax.vjp(lambda table: look_up(table, tokens), table)[1]
    return pullback(constrain(g, _ROWS).astype(jnp.float32))[0], None


_embed.defvjp(lambda dtype, *arrays: (_embed(dtype, *arrays), arrays), _backward)
