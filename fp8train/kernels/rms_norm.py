"""`fp8train.rms_norm`: the norm's kernels under `grad`, `vmap` and a mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from fp8train.config.parse import Count, convert
from fp8train.kernels import norm
from fp8train.kernels.choice import Kernels
from fp8train.parallel.manual import vary_alike

_TYPES = ("float32", "bfloat16", "float16")


def rms_norm(
    x: jax.Array,
    weight: jax.Array,
    eps: float = 1e-5,
    kernel: str = "auto",
    *,
    block_rows: int | None = None,
    product_dtype: DTypeLike = "float32",
) -> jax.Array:
    """Compute `x / sqrt(mean(x²) + eps) * weight` along the last axis, in the type of `x`.

    Args:
        kernel: "xla", "pallas" (Mosaic GPU; interpreted on a CPU), or "auto", which takes Pallas
            on a GPU of compute capability 9.0.
        block_rows: how many rows one thread block of the kernel takes.
        product_dtype: the type in which products are formed. Sums are always float32.

    >>> rms_norm(jnp.float32([[1, -1, 1, -1]]) * 5, jnp.arange(4.0), eps=0).round(4).tolist()
    [[0.0, -1.0, 2.0, -3.0]]
    """
    x, weight, products = jnp.asarray(x), jnp.asarray(weight), jnp.dtype(product_dtype)
    for name, dtype in (("x", x.dtype), ("weight", weight.dtype), ("product_dtype", products)):
        if dtype.name not in _TYPES:
            raise TypeError(f"{name} is {dtype.name}. rms_norm takes {', '.join(_TYPES)}.")
    if x.ndim == 0 or weight.shape != x.shape[-1:]:
        raise ValueError(
            f"weight has shape {weight.shape}, and x {x.shape}. It needs one entry for each "
            "element of the last axis of x."
        )
    convert(Count | None, block_rows, "block_rows")
    kernels = Kernels.choose(kernel, jax.devices()[0], "kernel")
    if not kernels.fused or x.size == 0:
        return norm.reference(x, weight, eps, products)
    chosen = norm.NormKernels(eps, kernels.interpret, block_rows, products)
    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes:  # The kernels need whole rows.
        x = jax.reshard(x, sharding.update(spec=PartitionSpec(*sharding.spec[: x.ndim - 1])))
        weight = jax.reshard(weight, sharding.update(spec=PartitionSpec()))
    return _norm(chosen, *vary_alike(x, weight))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _norm(kernels: norm.NormKernels, x: jax.Array, weight: jax.Array) -> jax.Array:
    forward = _by_rows(lambda *args: (kernels.forward(*args),), "... n, n -> ... n")
    mapped = jax.custom_batching.custom_vmap(lambda x, weight: forward(x, weight)[0])

    @mapped.def_vmap
    def _(size: int, batched: list[bool], x: jax.Array, weight: jax.Array) -> tuple[Any, bool]:
        if not batched[1]:  # The batch is just more rows.
            return mapped(x, weight), True
        xs = x if batched[0] else jnp.broadcast_to(x, (size, *x.shape))
        return jax.lax.map(lambda pair: mapped(*pair), (xs, weight)), True

    return mapped(x, weight)


def _backward(kernels: norm.NormKernels, saved: Any, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    backward = _by_rows(kernels.backward, "... n, n, ... n -> ... n, n")
    dx, dweight = jax.custom_batching.sequential_vmap(backward)(*saved, g)
    return dx, dweight.astype(saved[1].dtype)


_norm.defvjp(lambda kernels, x, weight: (_norm(kernels, x, weight), (x, weight)), _backward)


def _by_rows(kernel: Callable[..., Any], rule: str) -> Callable[..., Any]:
    """Have each device run `kernel(x, weight, ...)` on its own rows. XLA would gather them all.

    The first result is shaped like `x`. Any other is summed over the devices.
    """
    arguments, results = (side.count(",") + 1 for side in rule.split("->"))

    def plan(x: Any, sharding: Any) -> tuple[Callable[..., Any], Any, Any]:
        rows = PartitionSpec(*getattr(sharding, "spec", PartitionSpec())[: x.ndim - 1])

        def local(*arrays: jax.Array) -> Any:
            first, *sums = kernel(*arrays)
            return first, *(jax.lax.psum(s, tuple(jax.tree.leaves(tuple(rows)))) for s in sums)

        return local, (rows, PartitionSpec())[:results], (rows, PartitionSpec(), rows)[:arguments]

    def partition(mesh: Any, shapes: Any, _: Any) -> Any:
        local, *specs = plan(shapes[0], shapes[0].sharding)
        return mesh, local, *jax.tree.map(functools.partial(NamedSharding, mesh), specs)

    def call(*arrays: jax.Array) -> Any:
        sharding = jax.typeof(arrays[0]).sharding
        if sharding.mesh.manual_axes:  # Inside shard_map, these are the device's own rows.
            return tuple(vary_alike(arrays[0], *kernel(*arrays))[1:])
        if sharding.mesh.explicit_axes:
            local, out_specs, in_specs = plan(arrays[0], sharding)
            specs = {"mesh": sharding.mesh, "in_specs": in_specs, "out_specs": out_specs}
            return jax.shard_map(local, **specs, check_vma=False)(*arrays)
        # Only the compiler will know the sharding.
        partitioned = custom_partitioning(lambda *arrays: tuple(kernel(*arrays)))
        partitioned.def_partition(partition, sharding_rule=rule, need_replication_factors=("n",))
        return partitioned(*arrays)

    return call
