"""One projection of one device's experts on Blackwell, in MXFP8, NVFP4 or with one scale."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fp8train.kernels import micro_gemm, microblocks
from fp8train.kernels.microblocks import BLOCKS
from fp8train.numerics.formats import E4M3
from fp8train.numerics.observation import STATISTICS_SCOPE, amax_of
from fp8train.precision.block_dot import padded
from fp8train.precision.experts.grouped import (
    GroupedMatmul,
    LocalExperts,
    Looped,
    Tiled,
    TileOperands,
    unpadded,
)
from fp8train.precision.experts.seating import Round
from fp8train.precision.matmul import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Role


class GemmOperand(NamedTuple):
    """Matrices as Blackwell's grouped GEMM takes them: kept x contracted, in whole blocks."""

    values: Array
    scales: Array | None  # as in `MicroBlocks`
    overall: Array | None = None  # for each tile of tokens, or each expert's weight

    @classmethod
    def of(cls, x: Operand, dtype: jnp.dtype, *, over_rows: bool) -> "GemmOperand":
        """Lay out one tile of tokens, or one weight, for a dot over its first axis or the rest."""
        values = x.values.astype(dtype).reshape(len(x.values), -1)
        if not (tiling := x.tiling):
            return cls(padded(values.T if over_rows else values, 2), None, x.scale_inv)
        assert x.scale_inv is not None
        scales = x.scale_inv.reshape(-(-len(values) // tiling.height), -1)
        across, along = tiling.height, tiling.width
        if over_rows:
            values, scales, across, along = values.T, scales.T, along, across
        fmt = next(fmt for fmt, block in BLOCKS.items() if block == along)
        scales = jnp.repeat(microblocks.encoded(scales, fmt), across, axis=0)
        values = padded(values, 2)
        spare = (len(values) - len(scales), values.shape[1] // along - scales.shape[1])
        scales = microblocks.swizzled(jnp.pad(scales, [(0, n) for n in spare]))
        return cls(values, scales, x.overall)


def laid_out(spec: GroupedMatmul, weights: Operand) -> tuple[GemmOperand, GemmOperand]:
    """Lay the experts' weights out for the forward pass, and for the input's gradient."""
    of = functools.partial(GemmOperand.of, dtype=_holder(spec, Role.WEIGHT))
    forward = jax.vmap(functools.partial(of, over_rows=True))(weights.over_rows())
    return forward, jax.vmap(functools.partial(of, over_rows=False))(weights.over_columns())


class Microscaled(Looped):
    """Runs Blackwell's grouped GEMM, on tiles of 128 rows. Its `TileOperands` are `GemmOperand`s.

    The tensor cores apply only block scales within a sum. So where each tile of an expert has a
    float32 scale of its own, the weight's gradient stays a loop, and `over_rows` an `Operand`.
    """

    def __init__(self, spec: GroupedMatmul, share: LocalExperts) -> None:
        super().__init__(spec, share)
        self.kernels, (_, self.inputs, *self.outputs) = spec.backend.kernels, share.weights[0].shape
        self._transposed, self._weights = share.turned or laid_out(spec, share.weights)
        # These passes quantize each tile as the recipe itself would, and need no weight's gradient.
        looking = not spec.recipe.tiled and (spec.backend.probing or spec.backend.diagnosing)
        self._sums_groups = spec.sums_groups and not looking

    def cast(self, x: Tiled, role: Role, seats: Round) -> TileOperands:
        by_expert = self._sums_groups and not self.spec.recipe.tiled
        across, along, seen = (self._cast_by_expert if by_expert else super().cast)(x, role, seats)
        of = functools.partial(GemmOperand.of, dtype=_holder(self.spec, role))
        across = _joined(jax.vmap(functools.partial(of, over_rows=False))(across), 0)
        if self._sums_groups:
            along = _joined(jax.vmap(functools.partial(of, over_rows=True))(along), 1)
        return TileOperands(across, along, seen)

    def forward(self, x: TileOperands, seats: Round) -> Tiled:
        return self._project(FORWARD, x.over_columns, self._transposed, self.outputs, seats)

    def input_grad(self, g: TileOperands, seats: Round) -> Tiled:
        return self._project(INPUT_GRAD, g.over_columns, self._weights, [self.inputs], seats)

    def weight_grad(self, x: TileOperands, g: TileOperands, seats: Round) -> Array:
        if not self._sums_groups:
            return super().weight_grad(x, g, seats)
        a, b, dtype = x.over_rows, g.over_rows, jnp.dtype(self.spec.recipe.reduction_dtype)
        last = jnp.maximum(seats.ends - 1, 0)  # An expert's tiles all have its scale.
        overall = None if a.overall is None else (a.overall * b.overall)[last]
        with self.spec.scope(WEIGHT_GRAD):
            arrays = (*a[:2], *b[:2], seats.ends, overall)
            found = self.kernels.run(micro_gemm.WEIGHT_GRADIENT, *arrays, dtype=dtype)
        return unpadded(found[:, : self.inputs], self.outputs)

    def _project(
        self, name: str, a: GemmOperand, b: GemmOperand, shape: list[int], seats: Round
    ) -> Tiled:
        overall = (
            None if a.overall is None or b.overall is None else a.overall * b.overall[seats.expert]
        )
        arrays, dtype = (*a[:2], *b[:2], seats.ends, overall), jnp.dtype(self.spec.recipe.dtype)
        with self.spec.scope(name):
            found = self.kernels.run(micro_gemm.PROJECT, *arrays, dtype=dtype)
        return unpadded(found.reshape(*seats.pair.shape, -1), shape)

    def _cast_by_expert(self, x: Tiled, role: Role, seats: Round) -> TileOperands:
        """Quantize with one scale for all of an expert's tiles, even if it follows their amax."""
        recipe = self.spec.recipe
        x = lax.optimization_barrier(x.astype(recipe.dtype))  # as in `Matmul.operand`
        with jax.named_scope(STATISTICS_SCOPE):
            by_tile = jax.vmap(amax_of)(x)
            amax = jnp.zeros(len(seats.ends)).at[seats.expert].max(by_tile, indices_are_sorted=True)
        scale_of = jax.vmap(lambda state, own: recipe.tensor_scale(role, state, lambda: own))
        cast = jax.vmap(lambda x, scale: recipe._cast(x, role, scale, self.spec.backend.lowering))
        operand, seen = cast(x, scale_of(self.share.state, amax)[seats.expert])
        return TileOperands(operand, operand, seen)


def _joined(tiles: GemmOperand, axis: int) -> GemmOperand:
    """Join the tiles of tokens into one matrix, along its kept axis (0) or its contracted one."""

    def join(x: Array) -> Array:
        return lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)

    return GemmOperand(*jax.tree.map(join, tiles[:2]), tiles.overall)


def _holder(spec: GroupedMatmul, role: Role) -> jnp.dtype:
    """Return the FP8 type in which the GEMM takes a tensor. E4M3 holds NVFP4's values too."""
    return jnp.dtype((E4M3 if spec.recipe.microscaled else spec.recipe.format(role)).dtype)
