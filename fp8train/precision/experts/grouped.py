"""One projection of one device's experts: each tile of rows times the weight of its own expert.

The work of every form follows the routed tokens, not the count of experts. `Looped` serves every
recipe on every device. `OnKernels` runs each pass as one grouped GEMM, and so does `Microscaled`,
in a module of its own, for the recipes that Blackwell's GEMM takes in another layout.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fp8train import compat
from fp8train.kernels import block_gemm
from fp8train.kernels.block_cast import RECAST, Blocks, Way
from fp8train.kernels.cast import CastingKernel
from fp8train.kernels.choice import Kernels
from fp8train.kernels.kernel import Kernel
from fp8train.numerics.blocks import BLOCK
from fp8train.numerics.observation import Summary, discount, summarize
from fp8train.parallel.layout import constrain
from fp8train.precision.block_dot import grouped_gemm, padded
from fp8train.precision.dot import over_columns, over_rows
from fp8train.precision.experts.seating import Round
from fp8train.precision.matmul import FORWARD, INPUT_GRAD, WEIGHT_GRAD, Matmul, MatmulAxes
from fp8train.precision.operand import Operand
from fp8train.precision.recipe import Recipe, Role, ScaleState
from fp8train.precision.weight import Quantized, Weight

Tiled = Float[Array, "tiles rows ..."]
Ways = tuple[Way, ...]
Maker = tuple[CastingKernel, list[Tiled]] | None
"""A kernel that makes a tensor and quantizes it, with its arguments."""


@dataclass(frozen=True)
class GroupedMatmul(Matmul):
    """Everything static about a projection that each expert has."""

    @property
    def of_one_expert(self) -> Matmul:
        """The matmul of a single expert, with no kernel of ours and on one device."""
        kernels = self.backend.kernels  # cuDNN's GEMMs still come under the check on the card.
        kernels = replace(Kernels.XLA, fallbacks=kernels.fallbacks, note=kernels.note)
        backend = replace(self.backend, kernels=kernels)
        return Matmul(self.recipe, backend, 1, MatmulAxes(), self.wide_weight, frozen=self.frozen)

    def weight_operand(self, weight: Weight, state: ScaleState) -> Quantized:
        each = jax.vmap(self.of_one_expert.weight_operand)
        return weight.quantized or each(weight.read(self.axes.weight), state)

    def weight_operands(self, stack: Weight, state: ScaleState) -> Quantized:
        operand, seen = jax.vmap(self.weight_operand)(stack, state)

        # The scales are few, so they are gathered now, and not by each layer of each microbatch.
        def gathered(x: jax.Array) -> jax.Array:
            return constrain(x, ("experts", *[None] * (x.ndim - 2)))

        if self.on_tensor_memory and self.recipe.tiled:  # Not these: they travel as bytes.
            return operand, jax.tree.map(gathered, seen)
        scales, seen = jax.tree.map(gathered, (operand.scale_inv, seen))
        return operand._replace(scale_inv=scales), seen

    def for_update(self, observations: jax.Array) -> jax.Array:
        """Give an expert that got no token its whole layer's observations, for sound scales."""
        idle = summarize(observations).amax[..., None] == 0
        return jnp.where(idle, observations.sum(-3, keepdims=True), observations)

    def observed_each(self, seen: Any) -> jax.Array:
        """Pack one tensor's measurements for each tile, or each expert, along the first axis."""
        return jax.vmap(lambda x: self.observed([x])[0])(seen)

    @property
    def on_kernels(self) -> bool:
        """Whether the grouped GEMM takes its operands."""
        recipe, kernels = self.recipe, self.backend.kernels
        if not kernels.has(*block_gemm.KERNELS):
            return False
        if recipe.tiled:
            return self.in_blocks or (recipe.microscaled and kernels.tensor_memory)
        if not recipe.fp8:
            return recipe.dtype != "float32"
        if kernels.tensor_memory and type(recipe).tensor_scale is Recipe.tensor_scale:
            return False  # Nothing says that an expert's tiles have one scale.
        alike = len({recipe.format(role) for role in Role}) == 1
        return alike or not kernels.on_gpu or compat.mosaic_mixes_fp8_formats()

    @property
    def on_tensor_memory(self) -> bool:
        """Whether it runs as `Microscaled`."""
        other = self.recipe.fp8 and not self.recipe.block_scaled
        return other and self.on_kernels and self.backend.kernels.tensor_memory

    @property
    def native(self) -> bool:
        return super().native or (self.on_tensor_memory and self.backend.kernels.on_gpu)


class LocalExperts(NamedTuple):
    """One device's arrays of a projection. Each has a leading axis of experts."""

    weights: Operand
    state: ScaleState
    addend: Any  # see `Projection`
    turned: Any = None  # if at hand: each weight's transpose, flat; or `microscaled.laid_out`'s


class TileOperands(NamedTuple):
    """A tensor's tiles as operands, in the form that its projection takes."""

    over_columns: Any
    over_rows: Any
    seen: Any  # for each tile


class Looped:
    """Loops over the tiles, with the casts and dots of a plain `Matmul`."""

    def __init__(self, spec: GroupedMatmul, share: LocalExperts) -> None:
        self.spec, self.share, self.one = spec, share, spec.of_one_expert

    def cast(self, x: Tiled, role: Role, seats: Round) -> TileOperands:
        """Quantize each tile under its expert's scale."""
        states = jax.tree.map(lambda x: x[seats.expert], self.share.state)
        x = x.astype(self.spec.recipe.dtype)
        operand, seen = jax.vmap(lambda x, state: self.one.operand(x, role, state, 1))(x, states)
        return TileOperands(operand.over_columns(), operand.over_rows(), seen)

    def cast_made(self, x: Tiled, by: Maker, role: Role, seats: Round, ways: Ways) -> TileOperands:
        """Quantize `x`, with the fused kernel if there is one. Only `ways` will be read."""
        return self.cast(x, role, seats)

    def cast_arrived(self, x: Operand, role: Role, seats: Round, ways: Ways) -> TileOperands:
        """Quantize each row's token, given the tokens as they have crossed the mesh."""
        return self.cast(arrived(x, seats), role, seats)

    def forward(self, x: TileOperands, seats: Round) -> Tiled:
        def one(x: Operand, weight: Operand) -> jax.Array:
            return self.one.dot(FORWARD, over_columns(x, 1), over_rows(weight, 1), Role.GRADIENT)

        return self._each(one, x, self.share.weights.over_rows(), seats)

    def input_grad(self, g: TileOperands, seats: Round) -> Tiled:
        def one(g: Operand, weight: Operand) -> jax.Array:
            return self.one.dot(INPUT_GRAD, over_columns(g, 1), over_columns(weight, 1), Role.INPUT)

        return self._each(one, g, self.share.weights.over_columns(), seats)

    def weight_grad(self, x: TileOperands, g: TileOperands, seats: Round) -> jax.Array:
        def add(total: jax.Array, own: Any) -> tuple[jax.Array, None]:
            x, g, expert = own
            found = self.one.dot(WEIGHT_GRAD, over_rows(x, 1), over_rows(g, 1), Role.WEIGHT)
            return total.at[expert].add(found.astype(jnp.float32)), None

        zeros = jnp.zeros(self.share.weights.values.shape, jnp.float32)
        total, _ = jax.lax.scan(add, zeros, (x.over_rows, g.over_rows, seats.expert))
        return total.astype(self.spec.recipe.reduction_dtype)

    def observed(
        self, rows: TileOperands, lost: jax.Array | float, seats: Round
    ) -> jax.Array | None:
        """Sum a tensor's observations by expert. The share `lost` underflowed on its way here."""
        if (seen := rows.seen) is None:
            return None
        if isinstance(seen, Summary):
            seen = seen._replace(underflows=seen.underflows + lost * seen.elements * seats.filled)
            seen = self.spec.observed_each(seen)
            seen *= discount(seats.filled)
        return jax.ops.segment_sum(seen, seats.expert, len(seats.ends), indices_are_sorted=True)

    def _each(
        self, dot: Callable[..., jax.Array], x: TileOperands, weights: Operand, seats: Round
    ) -> Tiled:
        def one(own: tuple[Operand, jax.Array]) -> jax.Array:
            tile, expert = own
            pick = functools.partial(jax.lax.dynamic_index_in_dim, index=expert, keepdims=False)
            return dot(tile, jax.tree.map(pick, weights))

        return jax.lax.map(one, (x.over_columns, seats.expert))


class OnKernels(Looped):
    """Runs the grouped GEMM, on tiles of 128 rows. Its `TileOperands` hold `Blocks`."""

    def __init__(self, spec: GroupedMatmul, share: LocalExperts) -> None:
        super().__init__(spec, share)
        (values, scales, *_), self.kernels = share.weights, spec.backend.kernels
        count, self.inputs, *self.outputs = values.shape
        values = padded(self._held(values, Role.WEIGHT).reshape(count, self.inputs, -1), 2)
        grid = (count, values.shape[1] // BLOCK, values.shape[2] // BLOCK)
        if scales is not None:
            scales = scales.reshape(count, -1, grid[2] if spec.in_blocks else 1)
            scales = jnp.broadcast_to(scales, grid)
        self._weights = values, scales
        self._transposed = jax.tree.map(jnp.matrix_transpose, self._weights)
        if share.turned is not None:
            turned = self._held(share.turned, Role.WEIGHT).reshape(count, -1, self.inputs)
            self._transposed = padded(turned, 2), self._transposed[1]
        whole = self.inputs % BLOCK == self.outputs[-1] % BLOCK == 0
        self._fused = spec.in_blocks and whole and not spec.backend.diagnosing

    def cast(self, x: Tiled, role: Role, seats: Round) -> TileOperands:
        across, along, seen = super().cast(x, role, seats)
        tiles, width = len(x), x[0, 0].size
        values = [padded(self._held(y.values, role).reshape(-1, width), 1) for y in (across, along)]
        scales: list[Any] = [None, None]
        if across.scale_inv is not None and self.spec.in_blocks:
            scales = [
                across.scale_inv.reshape(tiles * BLOCK, -1).T,
                padded(along.scale_inv.reshape(tiles, -1), 1),
            ]
        elif across.scale_inv is not None:  # Each of a tile's blocks has the tile's scale.
            by_row, padded_width = jnp.repeat(across.scale_inv, BLOCK), values[0].shape[1]
            scales = [
                jnp.tile(by_row, (padded_width // BLOCK, 1)),
                jnp.tile(across.scale_inv[:, None], (1, padded_width)),
            ]
        return TileOperands(Blocks(values[0], scales[0]), Blocks(values[1].T, scales[1]), seen)

    def cast_made(self, x: Tiled, by: Maker, role: Role, seats: Round, ways: Ways) -> TileOperands:
        if not (self._fused and by):
            return self.cast(x, role, seats)
        return cast_tiles(self.kernels, by[0].in_blocks, by[1], ways)

    def cast_arrived(self, x: Operand, role: Role, seats: Round, ways: Ways) -> TileOperands:
        if not (self._fused and x.scale_inv is not None):
            return super().cast_arrived(x, role, seats, ways)
        values, scales = map(seats.of_tokens, (self._held(x.values, role), x.scale_inv))
        rows = TileOperands(None, None, None)
        if "columns" in ways:
            rows = cast_tiles(self.kernels, RECAST, [values, scales], ("columns",))
        values, scales = (jax.lax.collapse(own, 0, 2) for own in (values, scales))
        return rows._replace(over_columns=Blocks(values, scales.T))

    def forward(self, x: TileOperands, seats: Round) -> Tiled:
        return self._project(FORWARD, x, self._transposed, self.outputs, seats)

    def input_grad(self, g: TileOperands, seats: Round) -> Tiled:
        return self._project(INPUT_GRAD, g, self._weights, [self.inputs], seats)

    def weight_grad(self, x: TileOperands, g: TileOperands, seats: Round) -> jax.Array:
        arrays, dtype = (*x.over_rows, *g.over_rows, seats.ends), self.spec.recipe.reduction_dtype
        with self.spec.scope(WEIGHT_GRAD):
            found = grouped_gemm(self.kernels, block_gemm.WEIGHT_GRADIENT, *arrays, dtype=dtype)
        return unpadded(found[:, : self.inputs], self.outputs)

    def _project(
        self, name: str, x: TileOperands, weights: Any, shape: list[int], seats: Round
    ) -> Tiled:
        arrays, dtype = (*x.over_columns, *weights, seats.ends), self.spec.recipe.dtype
        with self.spec.scope(name):
            found = grouped_gemm(self.kernels, block_gemm.PROJECT, *arrays, dtype=dtype)
        return unpadded(found.reshape(*seats.pair.shape, -1), shape)

    def _held(self, values: jax.Array, role: Role) -> jax.Array:
        """Cast FP8 values to their own type, from the wider one in which a CPU holds them."""
        recipe = self.spec.recipe
        return values.astype(recipe.format(role).dtype if recipe.fp8 else recipe.dtype)


def cast_tiles(kernels: Kernels, kernel: Kernel, arrays: list[Tiled], ways: Ways) -> TileOperands:
    """Run a kernel that casts in blocks, on all tiles' rows as one matrix."""
    matrices = (x.reshape(math.prod(x.shape[:2]), -1) for x in arrays)
    found = kernels.run(kernel, *matrices, ways=ways)
    copies = dict(zip(ways, found.copies, strict=True))
    return TileOperands(copies.get("rows"), copies.get("columns"), found.summary())


def arrived(x: Operand, seats: Round) -> Tiled:
    """Gather each row's token, and apply any scales."""
    rows = jax.tree.map(seats.of_tokens, x)
    return rows.values if x.scale_inv is None else jax.vmap(Operand.restored)(rows)


def unpadded(x: jax.Array, shape: list[int]) -> jax.Array:
    """Cut the padding off the last axis of a GEMM's result, and give that axis this shape."""
    return x[..., : math.prod(shape)].reshape(*x.shape[:-1], *shape)
