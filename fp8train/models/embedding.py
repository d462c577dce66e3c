"""The lookup of each token's row in a sharded table."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fp8train.parallel.layout import constrain

Table = Float[Array, "vocab width"]
Tokens = Int[Array, "batch seq"]
_ROWS = ("batch", None, None)


def embed(table: Table, tokens: Tokens, dtype: Any) -> Float[Array, "batch seq width"]:
    """Look up the tokens' rows. The table crosses the mesh in `dtype`; its gradient is float32."""
    return _embed(dtype, table.astype(jnp.float32), tokens)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _embed(dtype: Any, table: Table, tokens: Tokens) -> Array:
    return look_up(constrain(table.astype(dtype), ("vocab", "hidden")), tokens)


def look_up(table: Table, tokens: Tokens) -> Array:
    """The tokens' rows, in the table's own type."""
    return constrain(constrain(table, ("vocab", None))[tokens], _ROWS)


def _backward(_: Any, kept: tuple[Table, Tokens], g: Array) -> tuple[Table, None]:
    table, tokens = kept
    pullback = jax.vjp(lambda table: look_up(table, tokens), table)[1]
    return pullback(constrain(g, _ROWS).astype(jnp.float32))[0], None


_embed.defvjp(lambda dtype, *arrays: (_embed(dtype, *arrays), arrays), _backward)
