"""A stand-in for fused attention, for programs that are traced and never run."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive


def abstract_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, *, ours: bool = False
) -> jax.Array:
    """Trace an operation with the operands, results and residuals of cuDNN's causal attention.

    The real one needs cuDNN even to be traced. `ours` tells the cost model that it stands for our
    Pallas kernel.
    """
    bias = [] if mask is None else [jnp.where(mask, 0, -jnp.inf).astype(q.dtype)]
    return _attention(ours, q, k, v, bias)


def _forward(ours: bool, q: jax.Array, k: jax.Array, v: jax.Array, bias: Any) -> Any:
    mixed, log_sums = _forward_p.bind(q, k, v, *bias, mask_type="CAUSAL", ours=ours)
    return mixed, (q, k, v, *bias, mixed, log_sums)


def _backward(ours: bool, kept: Any, g: jax.Array) -> Any:
    return *_backward_p.bind(*kept, g, mask_type="CAUSAL", ours=ours), None


_attention = jax.custom_vjp(lambda *args: _forward(*args)[0], nondiff_argnums=(0,))
_attention.defvjp(_forward, _backward)

_forward_p, _backward_p = Primitive("fp8train_attention"), Primitive("fp8train_attention_backward")
_forward_p.multiple_results = _backward_p.multiple_results = True
_forward_p.def_abstract_eval(
    lambda q, *_, **__: (q, q.update(shape=q.shape[:3], dtype=jnp.dtype("float32")))
)
_backward_p.def_abstract_eval(lambda q, k, v, *_, **__: (q, k, v))
