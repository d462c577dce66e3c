"""Tests and times each axis of the mesh, before a run relies on it."""

from time import perf_counter

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fp8train.errors import Failure, warn
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.placement import put
from fp8train.parallel.stopping import time_limit

LIKE_TCP = 10e9
"""Bytes a second. One 100 Gb/s adapter passes more under RDMA, and NCCL's sockets seldom do."""

_SUMMED_BYTES = {"gpu": 2**28, "cpu": 2**20}  # on each device: enough to hide the latency
_TIMINGS = 3


def check_links(mesh: Mesh, seconds: float) -> list[tuple[str, str]]:
    """Check and time each axis, and return a line for the console. Virtual devices get none."""
    group, platform = current_group(), mesh.devices.flat[0].platform
    if mesh.size == 1 or (group.count == 1 and platform == "cpu"):
        return []

    group.meet()
    fix = "Check the network between the hosts; NCCL_DEBUG=INFO shows which interface it uses"
    with time_limit("a first sum over all devices", seconds, fix):
        _check_sums(mesh)
        size = _SUMMED_BYTES.get(platform, _SUMMED_BYTES["cpu"])
        own = {axis: bandwidth(mesh, axis, size) for axis, n in mesh.shape.items() if n > 1}
    every = group.gather(own)
    rates = {axis: min(found[axis] for found in every) for axis in own}
    if platform == "gpu":
        owners = np.vectorize(lambda device: device.process_index)(mesh.devices)
        between = {x: bool(np.ptp(owners, axis=n).any()) for n, x in enumerate(mesh.axis_names)}
        for notice in slow_links(rates, between):
            warn(notice)
    line = ", ".join(f"{axis} {rate / 1e9:.3g} GB/s" for axis, rate in rates.items())
    return [("links", line + "; between processes, CPUs always use TCP" * (platform == "cpu"))]


def bandwidth(mesh: Mesh, axis: str, size: int) -> float:
    """Time a sum of `size` bytes along `axis`, and return NCCL's "bus bandwidth", in bytes/s."""
    spec, count = PartitionSpec(mesh.axis_names), mesh.shape[axis]
    shape, sharding = (mesh.size, size // 4), NamedSharding(mesh, spec)
    ones = jax.jit(lambda: jnp.ones(shape, jnp.float32), out_shardings=sharding)()
    summing = jax.jit(
        jax.shard_map(lambda x: jax.lax.psum(x, axis), mesh=mesh, in_specs=spec, out_specs=spec)
    )

    def timed() -> float:
        start = perf_counter()
        summing(ones).block_until_ready()
        return perf_counter() - start

    timed()  # It compiles, and connects.
    return 2 * (count - 1) / count * size / min(timed() for _ in range(_TIMINGS))


def slow_links(rates: dict[str, float], between_processes: dict[str, bool]) -> list[str]:
    return [
        f'the "{axis}" axis carries {rate / 1e9:.2g} GB/s, which looks like TCP, not RDMA or '
        "NVLink. With NCCL_DEBUG=INFO, NET/Socket in the log confirms it. The usual causes are a "
        "container with no RDMA devices, and a low memlock limit (ulimit -l)."
        for axis, rate in rates.items()
        if rate < LIKE_TCP and between_processes[axis]
    ]


def _check_sums(mesh: Mesh) -> None:
    """Sum known numbers along each axis of the mesh, as the step will."""
    numbers = np.arange(1, mesh.size + 1, dtype=np.int32).reshape(mesh.axis_sizes)
    spread, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (mesh.axis_names, ()))
    summing = jax.jit(lambda x: [x.sum(axis) for axis in range(x.ndim)], out_shardings=whole)
    sums = jax.device_get(summing(put(numbers, spread)))
    if not all(np.array_equal(found, numbers.sum(axis)) for axis, found in enumerate(sums)):
        group = current_group()
        raise Failure(f"a sum over all devices came out wrong on {group.name(group.index)}.")
