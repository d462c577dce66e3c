"""One projection of one device's experts on Blackwell: in MXFP8, NVFP4, or FP8 with one scale."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fp8train.kernels import cast, micro_cast, micro_gemm, microblocks, tiles
from fp8train.kernels.microblocks import MicroBlocks
from fp8train.numerics.blocks import BLOCK
from fp8train.numerics.formats import E2M1, E4M3
from fp8train.numerics.observation import STATISTICS_SCOPE, amax_of, measure
from fp8train.numerics.quantize import quantize
from fp8train.precision.block_dot import padded
from fp8train.precision.experts.grouped import (
    GroupedMatmul,
    LocalExperts,
    Looped,
    Maker,
    Tiled,
    TileOperands,
    Ways,
    arrived,
    cast_tiles,
    unpadded,
)
from fp8train.precision.experts.seating import Round
from fp8train.precision.matmul import FORWARD, INPUT_GRAD, WEIGHT_GRAD
from fp8train.precision.microscaling import micro_blocks
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Role, ScaleState

_TILES = "tiles"  # the name of the axis that `vmap` maps over


class Microscaled(Looped):
    """Runs Blackwell's grouped GEMM, on tiles of 128 rows. Its `TileOperands` hold `MicroBlocks`.

    Those have an `overall` scale for each tile, if any; and no `scales`, if that is their only one.
    The tensor cores apply only block scales within a sum, so for a weight's gradient all of an
    expert's tiles must have one overall scale.
    """

    def __init__(self, spec: GroupedMatmul, share: LocalExperts) -> None:
        super().__init__(spec, share)
        recipe, backend = spec.recipe, spec.backend
        self.kernels, (_, self.inputs, *self.outputs) = backend.kernels, share.weights.values.shape
        both: Any = share.turned or laid_out(spec, share.weights)
        self._transposed, self._weights = both
        shares_scale = not recipe.tiled or recipe.format(Role.GRADIENT) is E2M1
        # A pass for statistics looks at each tile by itself, and drops the weight's gradient.
        self._loops = shares_scale and (backend.probing or backend.diagnosing)
        self._pools = shares_scale and not self._loops

    def cast(self, x: Tiled, role: Role, seats: Round) -> TileOperands:
        across, along, seen = (self._cast_pooled if self._pools else super().cast)(x, role, seats)
        across = _joined(_each_laid_out(self.spec, across, role, over_rows=False), 0)
        if not self._loops:
            along = _joined(_each_laid_out(self.spec, along, role, over_rows=True), 1)
        return TileOperands(across, along, seen)

    def cast_made(self, x: Tiled, by: Maker, role: Role, seats: Round, ways: Ways) -> TileOperands:
        if not (by and self._is_fused(role)):
            return self.cast(x, role, seats)
        return cast_tiles(self.kernels, by[0].in_microblocks, by[1], ways)

    def cast_arrived(self, x: Operand, role: Role, seats: Round, ways: Ways) -> TileOperands:
        if not self._is_fused(role):
            return super().cast_arrived(x, role, seats, ways)
        if x.scale_inv is not None:
            arrays = [seats.of_tokens(own) for own in (x.values.astype(E4M3.dtype), x.scale_inv)]
            return cast_tiles(self.kernels, micro_cast.RECAST, arrays, ways)
        if ways != ("rows",) or not tiles.fits(*x.values.shape):
            return cast_tiles(self.kernels, cast.CAST.in_microblocks, [arrived(x, seats)], ways)
        # Each token is cast once, and not once for each of its experts.
        (found,) = self.kernels.run(cast.CAST.in_microblocks, x.values, ways=ways).copies
        both = (found.values, microblocks.unswizzled(found.scales))
        values, scales = (lax.collapse(seats.of_tokens(own), 0, 2) for own in both)
        return TileOperands(MicroBlocks(values, microblocks.swizzled(scales)), None, None)

    def forward(self, x: TileOperands, seats: Round) -> Tiled:
        return self._project(FORWARD, x.over_columns, self._transposed, self.outputs, seats)

    def input_grad(self, g: TileOperands, seats: Round) -> Tiled:
        return self._project(INPUT_GRAD, g.over_columns, self._weights, [self.inputs], seats)

    def weight_grad(self, x: TileOperands, g: TileOperands, seats: Round) -> Array:
        if self._loops:
            return super().weight_grad(x, g, seats)
        a, b, dtype = x.over_rows, g.over_rows, jnp.dtype(self.spec.recipe.reduction_dtype)
        if self.kernels.on_gpu:
            # The input's gradient has a copy of the weights of its own. Collectives run in order,
            # so its gather must not start behind the long sum of this result.
            b = lax.optimization_barrier((b, self._weights))[0]
        last = jnp.maximum(seats.ends - 1, 0)  # Any of an expert's tiles has its scale.
        overall = None if a.overall is None else (a.overall * b.overall)[last]
        arrays = (a.values, a.scales, b.values, b.scales, seats.ends, overall)
        with self.spec.scope(WEIGHT_GRAD):
            found = self.kernels.run(micro_gemm.WEIGHT_GRADIENT, *arrays, dtype=dtype)
        return unpadded(found[:, : self.inputs], self.outputs)

    def _project(self, name: str, a: Any, b: Any, shape: list[int], seats: Round) -> Tiled:
        overall = None if a.overall is None else a.overall * b.overall[seats.expert]
        arrays = (a.values, a.scales, b.values, b.scales, seats.ends, overall)
        dtype = jnp.dtype(self.spec.recipe.dtype)
        with self.spec.scope(name):
            found = self.kernels.run(micro_gemm.PROJECT, *arrays, dtype=dtype)
        return unpadded(found.reshape(*seats.pair.shape, -1), shape)

    def _is_fused(self, role: Role) -> bool:
        """Return whether a kernel casts this tensor: one does, if both its copies are in MXFP8."""
        recipe, whole = self.spec.recipe, self.inputs % BLOCK == self.outputs[-1] % BLOCK == 0
        serves = recipe.microscaled and recipe.format(role) is E4M3 and recipe.dtype == "bfloat16"
        return serves and whole and not self.spec.backend.diagnosing

    def _cast_pooled(self, x: Tiled, role: Role, seats: Round) -> TileOperands:
        """Quantize each tile. A scale that follows an amax follows that of the expert's tiles."""
        recipe, lowering, experts = self.spec.recipe, self.spec.backend.lowering, seats.expert
        fmt = recipe.format(role)

        def one(x: Array, state: ScaleState, expert: Array) -> tuple[Operand, Any]:
            def pooled(amax: Array) -> Array:
                with jax.named_scope(STATISTICS_SCOPE):
                    return jnp.where(experts == expert, lax.all_gather(amax, _TILES), 0).max()

            if recipe.tiled:
                how: Any = {"outer_scale": lambda amax: recipe.outer_scale(pooled(amax))}
                return recipe.operand(x, role, state, 1, lowering=lowering, probing=False, **how)
            scale = recipe.tensor_scale(role, state, lambda: pooled(amax_of(x)))
            assert scale is not None
            return Operand(quantize(x, scale, fmt), 1 / scale), measure(x, scale, fmt)

        x = lax.optimization_barrier(x.astype(recipe.dtype))  # XLA would else store it in float32.
        states = jax.tree.map(lambda own: own[experts], self.share.state)
        operand, seen = jax.vmap(one, axis_name=_TILES)(x, states, experts)
        return TileOperands(operand.over_columns(), operand.over_rows(), seen)


def laid_out(spec: GroupedMatmul, weights: Operand) -> tuple[MicroBlocks, MicroBlocks]:
    """Lay the experts' weights out for the forward pass, and for the input's gradient."""
    forward = _each_laid_out(spec, weights.over_rows(), Role.WEIGHT, over_rows=True)
    return forward, _each_laid_out(spec, weights.over_columns(), Role.WEIGHT, over_rows=False)


def _each_laid_out(spec: GroupedMatmul, x: Operand, role: Role, *, over_rows: bool) -> Any:
    """Lay out each tile of tokens, or each weight, for a dot over its rows or its columns."""
    if x.tiling:
        return jax.vmap(functools.partial(micro_blocks, over_rows=over_rows))(x)
    values: Any = lax.collapse(x.values.astype(spec.recipe.format(role).dtype), 2)
    no_scales: Any = None
    return MicroBlocks(padded(values.mT if over_rows else values, 2), no_scales, x.scale_inv)


def _joined(each: MicroBlocks, axis: int) -> MicroBlocks:
    """Join the tiles of tokens into one matrix, along its kept axis (0) or its contracted one."""

    def join(x: Array) -> Array:
        return lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)

    return jax.tree.map(join, each._replace(overall=None))._replace(overall=each.overall)
