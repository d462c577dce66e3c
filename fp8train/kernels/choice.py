"""Whether the Pallas kernels run, and how."""

import enum
from typing import Any

from fp8train.config.parse import convert
from fp8train.config.schema import KernelChoice
from fp8train.errors import UsageError
from fp8train.sharding.devices import compute_capability

MEASURED_FASTER: frozenset[str] = frozenset({"NVIDIA H200"})
"""The device kinds on which the kernels have been measured to be right and faster."""


class Kernels(enum.Enum):
    XLA = "XLA"  # the plain-JAX references
    PALLAS = "Pallas"
    INTERPRETED = "Pallas, interpreted"  # the same kernels, on a CPU: right, and very slow

    @classmethod
    def choose(cls, setting: str, device: Any, key: str = "kernels") -> "Kernels":
        convert(KernelChoice, setting, key)
        if setting == "xla" or (setting == "auto" and device.device_kind not in MEASURED_FASTER):
            return cls.XLA
        if device.platform == "cpu":
            return cls.INTERPRETED
        if compute_capability(device) < (9, 0):
            raise UsageError(
                f"{key}=pallas cannot run on {device.device_kind}: Mosaic GPU needs an NVIDIA GPU "
                f"of compute capability 9.0 or later, such as the H100. Use {key}=xla."
            )
        return cls.PALLAS
