"""The fast implementations (*forms*) of attention, and which of them a device can run.

Each takes queries, keys, values, any sinks, and a `Reach`, which is None unless rows are packed
or striped. The option `window` is the length of a sliding window. `blockwise_attention` is their
reference.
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

from fp8train.kernels import flash, triton_flash
from fp8train.kernels.attention import (
    Keys,
    Queries,
    Reach,
    Sinks,
    blockwise_attention,
    in_blocks,
    within,
)
from fp8train.kernels.choice import BLACKWELL, HOPPER, Kernels
from fp8train.kernels.kernel import Kernel, TrialInputs
from fp8train.kernels.lowering import Lowering
from fp8train.parallel.devices import compute_capability
from fp8train.parallel.layout import Axes
from fp8train.parallel.manual import per_shard

MASKED_BLOCK = 2048  # queries whose mask is held at one time

_AMPERE = (8, 0)  # the first compute capability that multiplies in bfloat16
_KEYS: Axes = ("batch", None, "heads", None)
# Of q, k, v, the sinks and the reach.
_AXES: tuple[Axes, ...] = ((*_KEYS, None), _KEYS, _KEYS, _KEYS[2:], _KEYS[:2])


def _cudnn(q: Array, k: Array, v: Array, mask: Array | None, window: int | None) -> Array:
    sides = None if window is None else (window, 0)
    causal = q.shape[1] == k.shape[1]  # A later block of queries has only its mask to go by.
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=causal, local_window_size=sides, implementation="cudnn"
    )


def cudnn_attention(
    *arrays: Any, window: int | None = None, attend: Callable[..., Array] = _cudnn, **_: Any
) -> Queries:
    """Compute attention with cuDNN. A reach takes a mask, so the queries then go in blocks."""

    def masked(q: Array, k: Array, v: Array, visible: Array) -> Array:
        return attend(q, k, v, visible[:, None], None)

    def local(q: Array, k: Array, v: Array, sinks: None, reach: Reach) -> Array:
        if reach is None:
            return attend(q, k, v, None, window)
        return in_blocks(masked, MASKED_BLOCK, q, k, v, reach, window)

    return _on_each_device(local, *arrays)


def _our_attention(*arrays: Any, window: int | None, interpret: Any, attend: Any) -> Queries:
    def local(q: Array, k: Array, v: Array, sinks: Sinks, reach: Array) -> Array:
        return attend(q, k, v, reach, interpret, None if sinks is None else sinks.ravel())

    q, k, v, sinks, reach = arrays
    reach = within(reach, k.shape[1] if window is None else window, q)
    return _on_each_device(local, q, k, v, sinks, reach)


def abstract_form(form: Kernel) -> Kernel:
    """Return `form` with a stand-in for its kernel, for programs that are traced and never run.

    The stand-in has the operands, results and residuals of cuDNN's attention, which needs cuDNN
    even to be traced. For a kernel of ours, the parameter `ours` tells the cost model which it is.
    """
    ours = "mosaic" if form is PALLAS else "triton" if form in TRITON.values() else None

    def attend(q: Array, k: Array, v: Array, mask: Any, _: Any, sinks: Any = None) -> Array:
        bias = [] if ours or mask is None else [jnp.where(mask, 0, -jnp.inf).astype(q.dtype)]
        kind = "CAUSAL" if ours or q.shape[1] == k.shape[1] else "NO_MASK"
        dim = q.shape[-1]
        size = triton_flash.padded(dim) if ours == "triton" else dim
        mixed = _attention(ours, kind, *(_filled(x, size) for x in (q, k, v)), bias)[..., :dim]
        return mixed if sinks is None else mixed * sinks.astype(q.dtype)[None, None, :, None]

    return replace(form, fast=functools.partial(form.fast, attend=attend))


def _forward(ours: str | None, kind: str, q: Array, k: Array, v: Array, bias: Any) -> Any:
    mixed, log_sums = _forward_p.bind(q, k, v, *bias, mask_type=kind, ours=ours)
    return mixed, (q, k, v, *bias, mixed, log_sums)


def _backward(ours: str | None, kind: str, kept: Any, g: Array) -> Any:
    own = {"matmuls": triton_flash.BACKWARD_MATMULS} if ours == "triton" else {}
    return *_backward_p.bind(*kept, g, mask_type=kind, ours=ours, **own), None


_attention = jax.custom_vjp(lambda *args: _forward(*args)[0], nondiff_argnums=(0, 1))
_attention.defvjp(_forward, _backward)

_forward_p, _backward_p = Primitive("fp8train_attention"), Primitive("fp8train_attention_backward")
_forward_p.multiple_results = _backward_p.multiple_results = True
_forward_p.def_abstract_eval(
    lambda q, *_, **__: (q, q.update(shape=q.shape[:3], dtype=jnp.dtype("float32")))
)
_backward_p.def_abstract_eval(lambda q, k, v, *_, **__: (q, k, v))


@jax.named_scope("flash")
def _on_each_device(
    function: Callable[..., Array], q: Queries, k: Keys, v: Keys, *optional: Array | None
) -> Queries:
    """Run `function` on each device's shards, with the queries' heads on one axis.

    The kernels take heads of one size, so zeros fill the smaller: the values, or the other two.
    """
    dim, shape = max(q.shape[-1], v.shape[-1]), (*q.shape[:-1], v.shape[-1])

    def local(q: Array, k: Array, v: Array, *present: Array) -> tuple[Array]:
        rest = iter(present)
        others = [None if x is None else next(rest) for x in optional]
        own = q if q.shape[-1] == dim else q * (dim / q.shape[-1]) ** 0.5
        mixed = function(*(_filled(x, dim) for x in (jax.lax.collapse(own, 2, 4), k, v)), *others)
        return (mixed[..., : shape[-1]].reshape(*q.shape[:-1], -1),)

    arrays = zip((q, k, v, *optional), _AXES, strict=True)
    arguments = [(x, axes) for x, axes in arrays if x is not None]
    return per_shard(local, arguments, [(shape, _AXES[0])])[0]


def _filled(x: Array, dim: int) -> Array:
    """Fill each head with zeros, up to the size `dim`."""
    spare = dim - x.shape[-1]
    return jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, spare)]) if spare else x


def _plain(lowering: Lowering, *arrays: Any, window: int | None) -> Queries:
    q, k, v, sinks, reach = arrays
    return blockwise_attention(q, k, v, lowering, reach, window, sinks)


def _trial_inputs(most: int, *given: Any, window: Any) -> TrialInputs:
    """Pack documents of many lengths. Rows that must be shortened keep their last partial tile."""
    q, k, v, sinks, reach = given
    (rows, length, heads), stride = k.shape[:3], k.shape[1] // q.shape[1]
    if rows * length > most:
        rows, length, heads = 2, min(length, 2 * most + length % 128), min(heads, 2)
        length += -length % stride
        window = None if window is None else min(window, length // 3)
    sides = (q, length // stride), (k, length), (v, length)
    arrays = [x.update(shape=(rows, n, heads, *x.shape[3:])) for x, n in sides]
    arrays.append(None if sinks is None else sinks.update(shape=(heads, sinks.shape[1])))
    index = np.arange(length, dtype=np.int32)
    # A run may have one row, so the first has documents that begin both at and inside a tile. The
    # second has many short ones, as in fine-tuning, so that a form is timed on those too.
    short = [length * n * n // 257 for n in range(16)]
    firsts = [1, 3, length // 2, length * 6 // 7], [*short, length - 2], [length // 7]
    starts = [np.isin(index, own) for own in firsts]
    positions = index - np.maximum.accumulate(np.where(starts, index, 0), axis=1)
    positions = np.resize(positions[:, stride - 1 :: stride], (rows, length // stride))
    arrays.append(None if reach is None else positions)
    return arrays, {"window": window}


def _form(name: str, function: Callable[..., Any]) -> Kernel:
    return Kernel(
        f"attention in {name}",
        function,
        functools.partial(_plain, Lowering.CPU),  # Every device has float32 dots.
        _trial_inputs,
        tolerance=3e-2,
        differentiated=4,
        local=False,
        axes=_AXES,
        fallback=functools.partial(_plain, Lowering.NATIVE),
    )


def _our_form(name: str, kernel: Callable[..., Array], **options: Any) -> Kernel:
    attend = functools.partial(kernel, **options)
    return _form(name, functools.partial(_our_attention, attend=attend))


def _textbook(q: Queries, k: Keys, v: Keys, *_: Any, **__: Any) -> Queries:
    """Stand in for causal attention whose work is just that of heads of these sizes."""
    dim, shape = (q.shape[-1] + v.shape[-1]) // 2, (*q.shape[:-1], v.shape[-1])
    own = (jnp.zeros((*x.shape[:3], dim), x.dtype) for x in (jax.lax.collapse(q, 2, 4), k, v))
    mixed = _attention(
        None, "CAUSAL", *(x + y.sum() for x, y in zip(own, (q, k, v), strict=True)), []
    )
    return jnp.broadcast_to(mixed.sum(), shape)


TEXTBOOK = _form("a count of FLOPs", _textbook)
CUDNN = _form("cuDNN", cudnn_attention)
MASKED_CUDNN = _form("cuDNN, masked in blocks", cudnn_attention)
PALLAS = _our_form("Pallas", flash.attention)
TRITON = {
    own: _our_form("Triton", triton_flash.attention, capability=own) for own in triton_flash.TILINGS
}
"""Our Triton kernel, under each compute capability for which it has tiles."""


def attends(primitive: Primitive, *_: Any, **__: Any) -> bool:
    """Whether it is the forward pass of cuDNN's attention, or of a stand-in: a remat policy."""
    return primitive.name in ("dot_product_attention_fwd_wrapper", _forward_p.name)


def forms_for(
    device: Any,
    kernels: Kernels,
    dim: int,
    dtype: str,
    *,
    packed: bool,
    sinks: bool = False,
    triton: bool = True,
) -> tuple[Kernel, ...]:
    """Return the forms that can run such heads on this device, the best first.

    `triton` allows our Triton kernel, which also serves the cards that have no fused `kernels`.
    """
    ours = (PALLAS,) * (kernels.fused and dim <= flash.LARGEST_HEAD)
    if device.platform != "gpu":
        return ours * packed
    if dtype == "float32":
        return ()
    capability = compute_capability(device)
    if capability < _AMPERE:
        return ()
    if capability != HOPPER:  # Our Mosaic kernel uses instructions that only that generation has.
        tiled_for = BLACKWELL if capability[0] == BLACKWELL[0] else _AMPERE
        ours = (TRITON[tiled_for],) * (triton and dim <= triton_flash.LARGEST_HEAD)
    # JAX's conditions for cuDNN.
    cudnn = not sinks and dim % 8 == 0 and dim <= (256 if capability >= HOPPER else 128)
    return ours + (MASKED_CUDNN,) * cudnn if packed else (CUDNN,) * cudnn + ours
