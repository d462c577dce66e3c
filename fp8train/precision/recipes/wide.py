"""No quantization: the `fp32` and `bf16` recipes."""

from dataclasses import dataclass
from typing import ClassVar

import jax

from fp8train.config.parse import check_fields
from fp8train.precision.lowering import Lowering
from fp8train.precision.recipe import Operand, Role, ScaleState, WideType


@dataclass(frozen=True, kw_only=True)
class Wide:
    """Casts every operand to `dtype`, and keeps no state.

    >>> Wide(dtype="float32").fp8
    False
    """

    dtype: WideType = "bfloat16"
    fp8: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_fields(self)

    def init(self) -> ScaleState:
        return {}

    def quantize(
        self, x: jax.Array, role: Role, state: ScaleState, *, lowering: Lowering, calibrated: bool
    ) -> tuple[Operand, None]:
        return Operand(x.astype(self.dtype)), None

    def update(self, state: ScaleState, observations: jax.Array) -> ScaleState:
        return state


RECIPE = Wide
