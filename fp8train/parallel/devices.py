"""Finding the devices, or making virtual ones, and arranging them in a mesh."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.sharding import AxisType, Mesh

from fp8train.errors import Failure, UsageError, first_line
from fp8train.parallel.cluster.gpus import likely_cause, report_no_gpu

log = logging.getLogger(__name__)

MAX_VIRTUAL_DEVICES = 128


def local_mesh(shape: tuple[int, int] | None) -> Mesh:
    """A mesh of this machine's accelerators, or of as many virtual CPU devices as it needs."""
    devices: Sequence[Any] = jax.devices()
    data, model = shape or (len(devices), 1)
    count = data * model
    if devices[0].platform == "cpu":
        if count > MAX_VIRTUAL_DEVICES:
            raise UsageError(
                f"mesh={data}x{model} needs {count} devices, and a CPU stands in for at most "
                f"{MAX_VIRTUAL_DEVICES}. Use a smaller mesh, or compile it with `fp8train verify`."
            )
        devices = _virtual_devices(count)
    elif count != len(devices):
        raise _misfit((data, model), devices, "this machine has")
    return arrange(devices, (data, model))


def global_mesh(shape: tuple[int, int] | None, hosts: Sequence[str]) -> Mesh:
    """A mesh of all processes' devices. `hosts` says where each process runs.

    On CPUs, each makes its share of the virtual devices, so none may have been used yet.
    """
    if len(hosts) == 1:
        _devices_for_a_run()
        return local_mesh(shape)
    share, rest = divmod(shape[0] * shape[1], len(hosts)) if shape else (1, 0)
    if shape and rest:
        raise UsageError(
            f"the {shape[0] * shape[1]} devices of mesh={shape[0]}x{shape[1]} do not split over "
            f"{len(hosts)} processes. Use a multiple of {len(hosts)}, or drop mesh."
        )
    jax.config.update("jax_num_cpu_devices", min(share, MAX_VIRTUAL_DEVICES))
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


def across_hosts(
    devices: Sequence[Any], shape: tuple[int, int] | None, hosts: Sequence[str]
) -> Mesh:
    data, model = shape or (len(devices), 1)
    if data * model != len(devices):
        raise _misfit((data, model), devices, f"the {len(hosts)} processes have")
    ordered = by_host(devices, hosts)
    rows = np.reshape([hosts[device.process_index] for device in ordered], (data, model))
    if (rows != rows[:, :1]).any():
        log.warning(
            f'mesh={data}x{model} stretches the "model" axis across hosts, whose links are slow. '
            "It stays within a host if its size divides a host's count of devices."
        )
    return arrange(ordered, (data, model))


def by_host(devices: Sequence[Any], hosts: Sequence[str]) -> list[Any]:
    """A host's devices side by side, however its processes are numbered."""
    return sorted(
        devices, key=lambda d: (hosts.index(hosts[d.process_index]), d.process_index, d.id)
    )


def _misfit(shape: tuple[int, int], devices: Sequence[Any], who_has: str) -> UsageError:
    found = len(devices)
    shapes = [f"{found // m}x{m}" for m in range(1, found + 1) if found % m == 0]
    return UsageError(
        f"mesh={shape[0]}x{shape[1]} needs {shape[0] * shape[1]} devices, but {who_has} {found} "
        f"({devices[0].device_kind}). Use mesh={' or '.join(shapes)}, or choose the GPUs "
        "with CUDA_VISIBLE_DEVICES."
    )


def _virtual_devices(count: int) -> Sequence[Any]:
    if jax.device_count() < count:
        # The count is read when the backend starts, so the backend starts again.
        jax.extend.backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", count)
    return jax.devices()[:count]


def arrange(devices: Sequence[Any], shape: tuple[int, int]) -> Mesh:
    """Neighbouring devices, which have the fastest links, share the "model" axis."""
    return Mesh(np.reshape(devices, shape), ("data", "model"), axis_types=(AxisType.Auto,) * 2)


def compute_capability(device: Any) -> tuple[int, int]:
    """Of an NVIDIA GPU, and (0, 0) for any other device."""
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    return (int(major), int(minor[:1] or 0)) if major.isdigit() else (0, 0)


def has_fp8_units(device: Any) -> bool:
    """Whether XLA can give this device FP8 GEMMs."""
    return compute_capability(device) >= (8, 9)
