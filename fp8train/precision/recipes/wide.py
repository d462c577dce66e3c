"""No quantization: the `fp32` and `bf16` recipes."""

from dataclasses import dataclass
from typing import ClassVar

from fp8train.precision.recipe import Recipe, register_recipe


@dataclass(frozen=True, kw_only=True)
class Wide(Recipe):
    """Casts every operand to `dtype`, and keeps no state.

    >>> Wide(dtype="float32").fp8
    False
    """

    fp8: ClassVar[bool] = False


register_recipe("wide", Wide)
