"""Blockwise scaling, as DeepSeek-V3 and Transformer Engine define it: the `fp8_block` recipe."""

from dataclasses import dataclass

from fp8train.precision.recipe import Role, register_recipe
from fp8train.precision.tiled import TiledRecipe


@dataclass(frozen=True, kw_only=True)
class BlockScaling(TiledRecipe):
    """Tiles of 1 x 128 for inputs and gradients, and of 128 x 128 for weights.

    >>> BlockScaling().tile(Role.WEIGHT)
    (128, 128)
    """

    def tile(self, role: Role) -> tuple[int, int]:
        return (128 if role is Role.WEIGHT else 1), 128


register_recipe("block", BlockScaling)
