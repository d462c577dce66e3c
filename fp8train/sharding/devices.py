"""Finding the devices, or making virtual ones, and arranging them in a mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.sharding import AxisType, Mesh

from fp8train.errors import UsageError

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
        found = len(devices)
        shapes = [f"{found // m}x{m}" for m in range(1, found + 1) if found % m == 0]
        raise UsageError(
            f"mesh={data}x{model} needs {count} devices, but this machine has {found} "
            f"({devices[0].device_kind}). Use mesh={' or '.join(shapes)}, or choose the GPUs "
            "with CUDA_VISIBLE_DEVICES."
        )
    return arrange(devices, (data, model))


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
