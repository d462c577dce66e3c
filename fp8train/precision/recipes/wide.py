"""No quantization: the `fp32` and `bf16` recipes."""

from dataclasses import dataclass

import jax

from fp8train.kernels.lowering import Lowering
from fp8train.precision.recipe import Operand, Recipe, Role, ScaleState, register_recipe


@dataclass(frozen=True, kw_only=True)
class Wide(Recipe):
    """Casts every operand to `dtype`, and keeps no state.

    >>> Wide(dtype="float32").fp8
    False
    """

    def quantize(
        self, x: jax.Array, role: Role, state: ScaleState, *, lowering: Lowering, probing: bool
    ) -> tuple[Operand, None]:
        return Operand(x.astype(self.dtype)), None


register_recipe("wide", Wide)
