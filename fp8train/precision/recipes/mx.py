"""The Open Compute Project's microscaling format, with Transformer Engine's scales: `mxfp8`."""

from dataclasses import dataclass
from typing import ClassVar

from fp8train.kernels.microblocks import MX_BLOCK
from fp8train.precision.recipe import Role, register_recipe
from fp8train.precision.tiled import TiledRecipe


@dataclass(frozen=True, kw_only=True)
class MXFP8(TiledRecipe):
    """Blocks of 32 along the contracted axis. Each has an E8M0 scale, rounded up.

    >>> MXFP8().tile(Role.WEIGHT)
    (1, 32)
    """

    microscaled: ClassVar[bool] = True

    def tile(self, role: Role) -> tuple[int, int]:
        return 1, MX_BLOCK


register_recipe("mx", MXFP8)
