"""Finds the devices, or makes virtual ones, and arranges them in a mesh."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.sharding import AxisType, Mesh

from fp8train.config.mesh import MeshShape
from fp8train.errors import Failure, UsageError, first_line, warn
from fp8train.parallel.cluster.gpus import likely_cause, report_no_gpu

MAX_VIRTUAL_DEVICES = 128
_COUNT = "jax_num_cpu_devices"

MeshSizes = tuple[int, ...]
"""A `MeshShape`, or its sizes."""


@dataclass
class _Backend:
    """What is known of JAX's backend, whose count of CPU devices is fixed at its start."""

    ours: bool = False  # whether a call of the API started it
    users: bool = False  # whether, during a call, it is known to be the calling program's
    first_count: int | None = None  # of its devices, if a mesh has since needed more


_backend = _Backend()


@contextlib.contextmanager
def sharing_jax() -> Iterator[None]:
    """Within the block, do not restart a backend that the calling program started."""
    users = _has_started() and not _backend.ours
    _backend.ours, _backend.users = not users, users
    try:
        yield
    finally:
        _backend.ours, _backend.users = _has_started() and not users, False


@contextlib.contextmanager
def cpu_only() -> Iterator[None]:
    """If JAX has yet to start, keep it off the GPUs within the block, and stop it afterwards."""
    with contextlib.ExitStack() as undo:
        if not _has_started() and (platforms := jax.config.values["jax_platforms"]) != "cpu":
            jax.config.update("jax_platforms", "cpu")
            undo.callback(jax.config.update, "jax_platforms", platforms)
            undo.callback(jax.extend.backend.clear_backends)
        yield


def _has_started() -> bool:
    """Whether JAX has a backend. Its one public sign is that the count of devices is then fixed."""
    count = jax.config.values[_COUNT]
    try:
        jax.config.update(_COUNT, count + 1)
    except RuntimeError:
        return True
    jax.config.update(_COUNT, count)
    return False


def local_mesh(shape: MeshSizes | None) -> Mesh:
    """Return a mesh of this machine's accelerators, or of as many virtual CPU devices as needed."""
    devices: Sequence[Any] = jax.devices()
    shape = MeshShape(*shape or [_backend.first_count or len(devices)])
    if devices[0].platform != "cpu":
        return arrange(_all_of(devices, shape, "this machine has"), shape)
    if shape.size > MAX_VIRTUAL_DEVICES:
        raise UsageError(
            f"mesh={shape} needs {shape.size} devices, and a CPU stands in for at most "
            f"{MAX_VIRTUAL_DEVICES}. Use a smaller mesh, or compile it with `fp8train verify`."
        )
    if len(devices) < shape.size:
        if _backend.users:
            raise UsageError(
                f"mesh={shape} needs {shape.size} CPU devices, but this program has already "
                f"started JAX with {len(devices)}. Restart it, and right after `import jax` call "
                f'jax.config.update("{_COUNT}", {shape.size}).'
            )
        _backend.first_count = _backend.first_count or len(devices)
        jax.extend.backend.clear_backends()
        jax.config.update(_COUNT, shape.size)
    return arrange(jax.devices()[: shape.size], shape)


def global_mesh(shape: MeshSizes | None, hosts: Sequence[str]) -> Mesh:
    """Return a mesh of all processes' devices. `hosts` says where each process runs.

    On CPUs, each makes its share of the virtual devices, so none may have been used yet.
    """
    # NVIDIA's remedy for a process that hangs as it drives several GPUs: see docs/launching.md.
    os.environ.setdefault("NCCL_LAUNCH_MODE", "GROUP")
    if len(hosts) == 1:
        _devices_for_a_run()
        return local_mesh(shape)
    wanted = MeshShape(*shape or [len(hosts)])
    share, rest = divmod(wanted.size, len(hosts))
    if rest:
        raise UsageError(
            f"the {wanted.size} devices of mesh={wanted} do not split over "
            f"{len(hosts)} processes. Use a multiple of {len(hosts)}, or drop mesh."
        )
    jax.config.update(_COUNT, min(share, MAX_VIRTUAL_DEVICES))
    return across_hosts(_devices_for_a_run(), shape, hosts)


def _devices_for_a_run() -> Sequence[Any]:
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX_PLATFORMS rules the CPU out.
        cause = likely_cause(os.environ)
        raise Failure(f"JAX finds no device ({first_line(error)}): {cause}.") from error
    if devices[0].platform == "cpu":
        report_no_gpu(os.environ)
    return devices


def across_hosts(devices: Sequence[Any], shape: MeshSizes | None, hosts: Sequence[str]) -> Mesh:
    """Arrange all processes' devices, with those of a host side by side."""
    shape = MeshShape(*shape or [len(devices)])
    ordered = sorted(
        _all_of(devices, shape, f"the {len(hosts)} processes have"),
        key=lambda d: (hosts.index(hosts[d.process_index]), d.process_index, d.id),
    )
    rows = np.reshape([hosts[device.process_index] for device in ordered], (-1, shape.model))
    if (rows != rows[:, :1]).any():
        warn(
            f'mesh={shape} stretches the "model" axis across hosts, whose links are slow. '
            "It stays within a host if its size divides a host's count of devices."
        )
    return arrange(ordered, shape)


def _all_of(devices: Sequence[Any], shape: MeshShape, who_has: str) -> Sequence[Any]:
    """Return `devices`, or refuse a mesh that needs more or fewer."""
    if (found := len(devices)) == shape.size:
        return devices
    shapes = [f"{found // m}x{m}" for m in range(1, found + 1) if found % m == 0]
    raise UsageError(
        f"mesh={shape} needs {shape.size} devices, but {who_has} {found} "
        f"({devices[0].device_kind}). Use mesh={' or '.join(shapes)}, or choose the GPUs "
        "with CUDA_VISIBLE_DEVICES."
    )


def arrange(devices: Sequence[Any], shape: MeshSizes) -> Mesh:
    """Arrange these devices in a mesh, in their order."""
    axes = MeshShape(*shape).axes
    grid = np.reshape(devices, list(axes.values()))
    return Mesh(grid, tuple(axes), axis_types=(AxisType.Auto,) * len(axes))


def compute_capability(device: Any) -> tuple[int, int]:
    """Return an NVIDIA GPU's compute capability, or (0, 0) for any other device."""
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    return (int(major), int(minor[:1] or 0)) if major.isdigit() else (0, 0)


def has_fp8_units(device: Any) -> bool:
    """Whether XLA can give this device FP8 GEMMs."""
    return compute_capability(device) >= (8, 9)
