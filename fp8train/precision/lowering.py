"""One arithmetic, lowered to suit the device that a program is compiled for."""

import enum
from typing import Any

from fp8train.sharding.devices import has_fp8_units


class Lowering(enum.Enum):
    """Its value is the type that holds FP8 values. The values themselves are always the same."""

    NATIVE = None  # real float8 arrays, for tensor cores that take them
    BFLOAT16 = "bfloat16"  # an accelerator with no FP8 units
    CPU = "float32"  # every dot takes float32: most CPUs have no faster kernel

    @classmethod
    def for_device(cls, device: Any) -> "Lowering":
        if device.platform == "cpu":
            return cls.CPU
        return cls.NATIVE if has_fp8_units(device) else cls.BFLOAT16
