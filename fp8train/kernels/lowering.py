"""Chooses the types that hold FP8 values and that dots take, to suit a program's device."""

import enum
from typing import Any

import jax

from fp8train.parallel.devices import has_fp8_units


class Lowering(enum.Enum):
    """How FP8 arithmetic is carried out on a device.

    A member's value is the type that holds FP8 values. The values themselves are always the same.
    """

    NATIVE = None  # real float8 arrays, for tensor cores that take them
    BFLOAT16 = "bfloat16"  # an accelerator with no FP8 units
    # Every dot takes float32. On most CPUs nothing is faster, and XLA has no kernel at all for
    # small bfloat16 dots with a float32 result.
    CPU = "float32"
    # Decoding on a CPU is bound by reading the weights, and its dots are large: bfloat16 pays.
    CPU_NARROW = jax.numpy.bfloat16

    @classmethod
    def for_device(cls, device: Any) -> "Lowering":
        if device.platform == "cpu":
            return cls.CPU
        return cls.NATIVE if has_fp8_units(device) else cls.BFLOAT16

    def result(self, dtype: Any) -> Any:
        """Return the type to ask of a dot whose result is wanted in `dtype`."""
        return "float32" if self in (Lowering.CPU, Lowering.CPU_NARROW) else dtype

    def operand(self, x: jax.Array) -> jax.Array:
        """Cast `x` to the type that this device's dots take."""
        return x.astype("float32") if self is Lowering.CPU else x
