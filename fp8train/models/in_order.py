"""Unrolled layers whose weight gradients are each finished while the next layer goes backward.

Left alone, XLA puts all those GEMMs last, beside the gradients' sums. That is the fastest where
their operands are kept anyway. Under tensor parallelism they are gathered, and would wait whole.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def scan_in_order(layer: Callable[..., Any], x: jax.Array, weights: Any, others: Any) -> Any:
    """`jax.lax.scan(layer, x, (weights, others), unroll=True)`, with the same gradients."""

    def tied(carry: Any, own: Any) -> Any:
        x, baton, mine = _tie(*carry, own[0])
        x, result = layer(x, (mine, own[1]))
        return (x, baton), result

    baton = jax.tree.map(lambda stack: jnp.zeros(stack.shape[1:], stack.dtype), weights)
    (x, _), results = jax.lax.scan(tied, (x, baton), (weights, others), unroll=True)
    return x, results


@jax.custom_vjp
def _tie(x: jax.Array, baton: Any, weights: Any) -> Any:
    """Nothing reads the baton. As its gradient, a layer hands on that of its weights."""
    return x, baton, weights


def _backward(_: None, gradients: Any) -> Any:
    dx, handed, own = gradients
    return jax.lax.optimization_barrier((dx, handed))[0], own, own


_tie.defvjp(lambda *arguments: (arguments, None), _backward)
