"""`Operand`: a tensor's values and scales, in the form that a matmul takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fp8train.kernels.microblocks import ROWS
from fp8train.numerics.blocks import Tiling


@jax.tree_util.register_static
@dataclass(frozen=True)
class Transposed:
    """Marks values that are stored transposed: the axes of the tensor's rows come last."""

    tiling: Tiling | None = None  # of the scales, which lie as for the tensor itself


@jax.tree_util.register_static
@dataclass(frozen=True)
class Swizzled:
    """Marks a copy that only Blackwell's GEMM reads. It is `MicroBlocks`, with a tensor's axes.

    Its scales have the axes of `tiles.grid`, and then each tile's bytes. NVFP4's values are packed
    along the last axis, and it has an outer scale for each shard that a GEMM takes.
    """

    shape: tuple[int, ...]  # of the copy, unpacked
    lead: int  # how many of its axes the dot keeps
    turned: bool = False  # whether those are the tensor's columns

    @property
    def tiles(self) -> Tiling:
        return Tiling(self.lead, ROWS, ROWS)


class Operand(NamedTuple):
    """A matmul's operand, quantized or wide. `values * scale_inv` approximates the original.

    Each tensor meets two dots: one over its last axes, and one over its first, its rows. The second
    takes `by_rows` if there is one: a transposed copy, or one whose tiles run the other way.
    """

    values: jax.Array
    scale_inv: jax.Array | None = None  # a scalar, or one for each tile
    form: Tiling | Transposed | Swizzled | None = None
    by_rows: "Operand | None" = None
    overall: jax.Array | None = None  # a scalar that multiplies every tile's scale

    @property
    def tiling(self) -> Tiling | None:
        form = self.form.tiling if isinstance(self.form, Transposed) else self.form
        return form if isinstance(form, Tiling) else None

    def untiled(self, dtype: DTypeLike) -> "Operand":
        """Multiply each tile's scale in, which is exact even in bfloat16, and undo any transpose.

        The overall scale is any float32 number, so it stays apart.
        """
        own = self._replace(overall=None)
        if isinstance(self.form, Transposed) and self.tiling:
            rows = range(-self.tiling.lead, 0)
            values = jnp.moveaxis(self.values, rows, range(len(rows)))
            own = Operand(values, self.scale_inv, self.tiling)
        return Operand(own.restored().astype(dtype), self.overall)

    def over_columns(self) -> "Operand":
        return self._replace(by_rows=None)

    def over_rows(self) -> "Operand":
        return self.by_rows or self

    def map(self, function: Callable[[jax.Array], jax.Array]) -> "Operand":
        """Apply `function` to each copy of the values that is laid out like the original."""
        turned = isinstance(self.form, Transposed) or getattr(self.form, "turned", False)
        values = self.values if turned else function(self.values)
        return self._replace(values=values, by_rows=self.by_rows and self.by_rows.map(function))

    def each_scale_inv(self) -> jax.Array:
        """Return `scale_inv` in a shape that broadcasts against `values`, or 1 if there is none."""
        if isinstance(self.form, Tiling):
            assert self.scale_inv is not None
            scales = self.scale_inv if self.overall is None else self.scale_inv * self.overall
            return self.form.spread(scales, self.values.shape)
        return jnp.ones(()) if self.scale_inv is None else self.scale_inv

    def restored(self) -> jax.Array:
        """Return the dequantized values, in float32."""
        return self.values.astype(jnp.float32) * self.each_scale_inv()
