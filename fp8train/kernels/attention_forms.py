"""The fast implementations (*forms*) of attention, and which of them a device can run.

Each takes queries, keys, values and a `Reach`, which is None unless rows are packed. The option
`window` is the length of a sliding window. `blockwise_attention` is their reference.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jaxtyping import Array

from fp8train.kernels import flash
from fp8train.kernels.attention import Keys, Queries, Reach, blockwise_attention, visible_keys
from fp8train.kernels.choice import HOPPER, Kernels
from fp8train.kernels.kernel import Kernel, TrialInputs
from fp8train.kernels.lowering import Lowering
from fp8train.parallel.devices import compute_capability
from fp8train.parallel.layout import Axes
from fp8train.parallel.manual import per_shard

_KEYS: Axes = ("batch", None, "heads", None)
_AXES: tuple[Axes, ...] = ((*_KEYS, None), _KEYS, _KEYS, _KEYS[:2])  # of q, k, v and the reach


def _cudnn(q: Array, k: Array, v: Array, mask: Array | None, window: int | None) -> Array:
    sides = None if window is None or mask is not None else (window, 0)
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=True, local_window_size=sides, implementation="cudnn"
    )


def cudnn_attention(
    *arrays: Any, window: int | None = None, attend: Callable[..., Array] = _cudnn, **_: Any
) -> Queries:
    """Compute attention with cuDNN. A reach costs each row a length x length mask."""

    def local(q: Array, k: Array, v: Array, reach: Reach = None) -> Array:
        if reach is None:
            return attend(q, k, v, None, window)
        mask = visible_keys(0, q.shape[1], q.shape[1], within(reach, window, q))
        return attend(q, k, v, mask[:, None], window)

    return _on_each_device(local, *arrays)


def _pallas_attention(
    *arrays: Any, window: int | None, interpret: Any, attend: Any = flash.attention
) -> Queries:
    q, k, v, reach = arrays
    reach = within(reach, q.shape[1] if window is None else window, q)
    return _on_each_device(lambda *own: attend(*own, interpret), q, k, v, reach)


def abstract_form(form: Kernel) -> Kernel:
    """Return `form` with a stand-in for its kernel, for programs that are traced and never run.

    The stand-in has the operands, results and residuals of cuDNN's causal attention, which needs
    cuDNN even to be traced. `ours` tells the cost model that it stands for our Pallas kernel.
    """
    ours = form is PALLAS

    def attend(q: Array, k: Array, v: Array, mask: Array | None, _: Any) -> Array:
        bias = [] if ours or mask is None else [jnp.where(mask, 0, -jnp.inf).astype(q.dtype)]
        return _attention(ours, q, k, v, bias)

    return replace(form, fast=functools.partial(form.fast, attend=attend))


def _forward(ours: bool, q: Array, k: Array, v: Array, bias: Any) -> Any:
    mixed, log_sums = _forward_p.bind(q, k, v, *bias, mask_type="CAUSAL", ours=ours)
    return mixed, (q, k, v, *bias, mixed, log_sums)


def _backward(ours: bool, kept: Any, g: Array) -> Any:
    return *_backward_p.bind(*kept, g, mask_type="CAUSAL", ours=ours), None


_attention = jax.custom_vjp(lambda *args: _forward(*args)[0], nondiff_argnums=(0,))
_attention.defvjp(_forward, _backward)

_forward_p, _backward_p = Primitive("fp8train_attention"), Primitive("fp8train_attention_backward")
_forward_p.multiple_results = _backward_p.multiple_results = True
_forward_p.def_abstract_eval(
    lambda q, *_, **__: (q, q.update(shape=q.shape[:3], dtype=jnp.dtype("float32")))
)
_backward_p.def_abstract_eval(lambda q, k, v, *_, **__: (q, k, v))


def within(reach: Reach, window: int | None, q: Array) -> Reach:
    """Limit `reach` to `window`."""
    if window is None:
        return reach
    return jnp.full(q.shape[:2], window) if reach is None else jnp.minimum(reach, window)


@jax.named_scope("flash")
def _on_each_device(
    function: Callable[..., Array], q: Queries, k: Keys, v: Keys, reach: Reach = None
) -> Queries:
    """Run `function` on each device's shards, with the queries' heads on one axis."""

    def local(q: Array, *others: Array) -> tuple[Array]:
        return (function(jax.lax.collapse(q, 2, 4), *others).reshape(q.shape),)

    arguments = [
        (x, axes) for x, axes in zip((q, k, v, reach), _AXES, strict=True) if x is not None
    ]
    return per_shard(local, arguments, [(q.shape, _AXES[0])])[0]


def _plain(lowering: Lowering, *arrays: Any, window: int | None) -> Queries:
    q, k, v, reach = arrays
    return blockwise_attention(q, k, v, lowering, within(reach, window, q))


def _trial_inputs(most: int, q: Any, k: Any, v: Any, reach: Any, window: Any) -> TrialInputs:
    """Pack documents of many lengths. Rows that must be shortened keep their last partial tile."""
    rows, length, heads = q.shape[:3]
    if rows * length > most:
        rows, length, heads = 2, min(length, 2 * most + length % 128), min(heads, 2)
        window = None if window is None else min(window, length // 3)
    arrays = [x.update(shape=(rows, length, heads, *x.shape[3:])) for x in (q, k, v)]
    index = np.arange(length, dtype=np.int32)
    starts = [np.isin(index, firsts) for firsts in ([1, 3, length // 2], [length // 7, length - 2])]
    positions = index - np.maximum.accumulate(np.where(starts, index, 0), axis=1)
    arrays.append(None if reach is None else np.resize(positions, (rows, length)))
    return arrays, {"window": window}


def _form(name: str, function: Callable[..., Any]) -> Kernel:
    return Kernel(
        f"attention in {name}",
        function,
        functools.partial(_plain, Lowering.CPU),  # Every device has float32 dots.
        _trial_inputs,
        tolerance=3e-2,
        differentiated=3,
        local=False,
        axes=_AXES,
        fallback=functools.partial(_plain, Lowering.NATIVE),
    )


CUDNN = _form("cuDNN", cudnn_attention)
MASKED_CUDNN = _form("cuDNN, with a length x length mask", cudnn_attention)
PALLAS = _form("Pallas", _pallas_attention)


def forms_for(
    device: Any, kernels: Kernels, dim: int, dtype: str, *, packed: bool
) -> tuple[Kernel, ...]:
    """Return the forms that can run such heads on this device, the best first."""
    ours = (PALLAS,) * (kernels.fused and dim <= flash.LARGEST_HEAD)
    if device.platform != "gpu":
        return ours * packed
    if dtype == "float32":
        return ()
    capability = compute_capability(device)
    # JAX's conditions for cuDNN. Our kernel uses instructions that only one generation has.
    cudnn = capability >= (8, 0) and dim % 8 == 0 and dim <= (256 if capability >= HOPPER else 128)
    ours *= capability == HOPPER
    return ours + (MASKED_CUDNN,) * cudnn if packed else (CUDNN,) * cudnn + ours
