"""The fast forms of attention, and which of them may serve a run.

Each takes queries, keys, values and a `Reach`, which only packed rows have; and as the option
`window`, how many earlier tokens any query sees at most. `blockwise_attention` is their reference.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fp8train.kernels import flash
from fp8train.kernels.attention import Keys, Queries, Reach, blockwise_attention, visible_keys
from fp8train.kernels.choice import HOPPER, Kernels
from fp8train.kernels.kernel import Kernel, Sample, normal
from fp8train.kernels.lowering import Lowering
from fp8train.parallel.abstract import AbstractLayout, abstract_attention
from fp8train.parallel.devices import compute_capability
from fp8train.parallel.layout import Axes, active_layout
from fp8train.parallel.manual import per_shard

_SAMPLE_LENGTH = 512


def cudnn_attention(
    q: Queries, k: Keys, v: Keys, reach: Reach = None, *, window: int | None = None, **_: Any
) -> Queries:
    """A `reach` costs a mask of length x length numbers for each row, which all heads share."""

    def local(q: Array, k: Array, v: Array, reach: Reach = None) -> Array:
        length = q.shape[1]
        mask = None
        if reach is not None:
            mask = visible_keys(0, length, length, within(reach, window, q))[:, None]
        if isinstance(active_layout(), AbstractLayout):
            return abstract_attention(q, k, v, mask)
        sides = None if window is None or mask is not None else (window, 0)
        return jax.nn.dot_product_attention(
            q, k, v, mask=mask, is_causal=True, local_window_size=sides, implementation="cudnn"
        )

    return _on_each_device(local, q, k, v, reach)


def _pallas_attention(
    q: Queries, k: Keys, v: Keys, reach: Reach, *, window: int | None, interpret: Any
) -> Queries:
    def local(q: Array, k: Array, v: Array, reach: Array) -> Array:
        if isinstance(active_layout(), AbstractLayout):  # No tile is known to be skipped.
            return abstract_attention(q, k, v, None)
        return flash.attention(q, k, v, reach, interpret)

    furthest = q.shape[1] if window is None else window
    return _on_each_device(local, q, k, v, within(reach, furthest, q))


def within(reach: Reach, window: int | None, q: Array) -> Reach:
    """`reach`, and no further than `window`."""
    if window is None:
        return reach
    return jnp.full(q.shape[:2], window) if reach is None else jnp.minimum(reach, window)


@jax.named_scope("flash")
def _on_each_device(
    function: Callable[..., Array], q: Queries, k: Keys, v: Keys, reach: Reach
) -> Queries:
    """`function` takes the queries with one axis of heads."""

    def local(q: Array, *others: Array) -> tuple[Array]:
        return (function(jax.lax.collapse(q, 2, 4), *others).reshape(q.shape),)

    keys = ("batch", None, "heads", None)
    arguments: list[tuple[Array, Axes]] = [(q, (*keys, None)), (k, keys), (v, keys)]
    if reach is not None:
        arguments.append((reach, ("batch", None)))
    return per_shard(local, arguments, [(q.shape, (*keys, None))])[0]


def _reference(q: Queries, k: Keys, v: Keys, reach: Reach, *, window: int | None) -> Queries:
    """With float32 dots, which every device has."""
    return blockwise_attention(q, k, v, Lowering.CPU, within(reach, window, q))


def _sample(q: Any, k: Any, v: Any, reach: Any, *, window: int | None) -> Sample:
    """Two short rows that end as the real ones do. Their documents have all kinds of lengths."""
    length = min(q.shape[1], _SAMPLE_LENGTH + q.shape[1] % 128)
    shapes = [(2, length, min(x.shape[2], 2), *x.shape[3:]) for x in (q, k, v)]
    arrays: list[Any] = [normal(shape, q.dtype, seed) for seed, shape in enumerate(shapes)]
    index = np.arange(length, dtype=np.int32)
    starts = [np.isin(index, firsts) for firsts in ([1, 3, length // 2], [length // 7, length - 2])]
    positions = index - np.maximum.accumulate(np.where(starts, index, 0), axis=1)
    arrays.append(None if reach is None else positions)
    return arrays, {"window": None if window is None else min(window, length // 3)}


def _form(name: str, function: Callable[..., Any]) -> Kernel:
    return Kernel(f"attention in {name}", function, _reference, _sample, 3e-2, differentiated=3)


CUDNN = _form("cuDNN", cudnn_attention)
MASKED_CUDNN = _form("cuDNN, with a length x length mask", cudnn_attention)
PALLAS = _form("Pallas", _pallas_attention)


def forms_for(
    device: Any, kernels: Kernels, dim: int, dtype: str, *, packed: bool
) -> tuple[Kernel, ...]:
    """Those that the device, and heads of this size and type, allow. The best comes first."""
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
