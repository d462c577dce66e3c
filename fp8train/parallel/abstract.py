"""GPUs that exist only on paper. A program can be traced for them, with no CUDA installed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, AxisType

from fp8train.config.hardware import Hardware
from fp8train.config.schema import Rules
from fp8train.parallel.compiler import Kind
from fp8train.parallel.layout import Layout


@dataclass(frozen=True)
class AbstractDevice:
    """What the step builder asks of a device."""

    device_kind: str
    compute_capability: str
    platform: str = "gpu"


class AbstractLayout(Layout):
    def __init__(self, hardware: Hardware, axes: dict[str, int], rules: Rules) -> None:
        automatic = (AxisType.Auto,) * len(axes)
        mesh: Any = AbstractMesh(tuple(axes.values()), tuple(axes), automatic)
        super().__init__(mesh, rules)
        self.device = AbstractDevice(hardware.name, hardware.compute_capability)

    def jit(self, function: Callable[..., Any], kind: Kind | None = None, **options: Any) -> Any:
        return jax.jit(self.active()(function), **options)


def abstract_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None
) -> jax.Array:
    """Has the operands, results and residuals of cuDNN's causal attention, and cannot run.

    The real one needs cuDNN even to be traced.
    """
    bias = [] if mask is None else [jnp.where(mask, 0, -jnp.inf).astype(q.dtype)]
    return _attention(q, k, v, bias)


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any) -> tuple[jax.Array, Any]:
    mixed, log_sums = _forward_p.bind(q, k, v, *bias, mask_type="CAUSAL")
    return mixed, (q, k, v, *bias, mixed, log_sums)


def _backward(kept: Any, g: jax.Array) -> Any:
    return *_backward_p.bind(*kept, g, mask_type="CAUSAL"), None


_attention = jax.custom_vjp(lambda *args: _forward(*args)[0])
_attention.defvjp(_forward, _backward)

_forward_p, _backward_p = Primitive("fp8train_attention"), Primitive("fp8train_attention_backward")
_forward_p.multiple_results = _backward_p.multiple_results = True
_forward_p.def_abstract_eval(
    lambda q, *_, **__: (q, q.update(shape=q.shape[:3], dtype=jnp.dtype("float32")))
)
_backward_p.def_abstract_eval(lambda q, k, v, *_, **__: (q, k, v))
