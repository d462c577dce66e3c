"""Running a casting kernel on each device's shard, and joining what they measured."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.kernels import cast, tiles
from fp8train.kernels.block_cast import BOTH, BlockCast
from fp8train.kernels.cast import CastingKernel
from fp8train.kernels.choice import Kernels
from fp8train.kernels.rounding import Cast
from fp8train.numerics.blocks import BLOCK, Tiling
from fp8train.numerics.formats import Format
from fp8train.numerics.observation import Summary
from fp8train.parallel.layout import Axes
from fp8train.parallel.manual import mesh_axes_of, per_shard, shard_shape, spec_of
from fp8train.precision.operand import Operand, Transposed


@dataclass(frozen=True)
class Casting:
    """A request from a matmul to cast one tensor to FP8, or only to measure its amax."""

    kernels: Kernels
    fmt: Format
    shape: tuple[int, ...]  # of the tensor
    axes: Axes
    lead: int  # how many of them make up its rows
    transposed: bool  # whether a transposed copy is wanted too
    scale: jax.Array | None = None  # None asks for the amax alone

    @property
    def both_ways(self) -> bool:
        """Whether the kernel writes the transposed copy. If not, XLA makes it when it must."""
        local = shard_shape(self.shape, self.axes)
        sides = map(math.prod, (local[: self.lead], local[self.lead :]))
        return self.transposed and tiles.fits(*sides)

    def plain(self, x: jax.Array) -> Any:
        """Cast a tensor that is in memory already, with no producer fused in."""
        return self.run(cast.CAST, (x, self.axes))

    def run(self, kernel: CastingKernel, *arguments: tuple[jax.Array, Axes], **options: Any) -> Any:
        """Run a casting kernel on each shard. Returns a `Cast`, or the amax if `scale` is None.

        The kernel takes each array but a vector as a matrix.
        """
        shape, lead, both_ways = self.shape, self.lead, self.both_ways
        axes = (None,) * (len(shape) - len(self.axes)) + self.axes
        local, split = shard_shape(shape, axes), mesh_axes_of(shape, axes)
        options |= {"fmt": self.fmt, "both_ways": both_ways}

        def call(scale: jax.Array | None, *arrays: jax.Array) -> Any:
            return self.kernels.run(kernel, *as_matrices(arrays, local[:lead]), scale, **options)

        def measure(*arrays: jax.Array) -> tuple[jax.Array]:
            return (jax.lax.pmax(call(None, *arrays), split),)

        def quantize(*arrays: jax.Array) -> tuple[Any, ...]:
            found = call(*arrays)
            transposed = jax.tree.map(lambda t: t.reshape(rows_last(local, lead)), found.transposed)
            amax, counts = jax.lax.pmax(found.amax, split), jax.lax.psum(found.counts, split)
            return (found.values.reshape(local), amax, counts, transposed)[: len(results)]

        if self.scale is None:
            return per_shard(measure, arguments, [((), ())])[0]
        results = [(shape, axes), ((), ()), ((2,), ())]
        results += [(rows_last(shape, lead), rows_last(axes, lead))] * both_ways
        return Cast(*per_shard(quantize, [(self.scale, ()), *arguments], results))


@dataclass(frozen=True)
class BlockCasting(Casting):
    """A request to cast one tensor with a scale for each 128 values.

    If `transposed`, a second copy has its scales along the rows.
    """

    @property
    def tilings(self) -> list[Tiling]:
        return [Tiling(self.lead, 1, BLOCK), Tiling(self.lead, BLOCK, 1)][: 1 + self.transposed]

    @property
    def serves(self) -> bool:
        """Whether each shard is made of whole squares of blocks."""
        local, spec = shard_shape(self.shape, self.axes), spec_of(self.shape, self.axes)
        whole = tiles.fits(*map(math.prod, (local[: self.lead], local[self.lead :])))
        return whole and all(x.split(self.shape, local, spec) is not None for x in self.tilings)

    def run(self, kernel: CastingKernel, *arguments: tuple[jax.Array, Axes], **options: Any) -> Any:
        """Run the kernel's counterpart on each shard. Returns an `Operand`, and its `Summary`."""
        shape, lead, tilings = self.shape, self.lead, self.tilings
        local, spec = shard_shape(shape, self.axes), spec_of(shape, self.axes)
        split, ways = mesh_axes_of(shape, self.axes), BOTH[: len(tilings)]

        def quantize(*arrays: jax.Array) -> tuple[Any, ...]:
            matrices = as_matrices(arrays, local[:lead])
            found: BlockCast = self.kernels.run(kernel.in_blocks, *matrices, ways=ways, **options)
            (values, scales), *others = found.copies
            own = [values.reshape(local), scales.T.reshape(grids[0])]
            for values, scales in others:
                own += [values.reshape(rows_last(local, lead)), scales.reshape(grids[1])]
            amax, *counts = found.summary()
            amax = jax.lax.pmax(amax.max(), split)
            return *own, amax, jax.lax.psum(jnp.stack(counts).sum(1), split)

        grids = [x.grid(local) for x in tilings]
        layouts = [(shape, spec), (rows_last(shape, lead), jax.P(*rows_last(tuple(spec), lead)))]
        results: list[Any] = []
        for tiling, layout in zip(tilings, layouts, strict=False):
            results += [layout, (tiling.grid(shape), tiling.split(shape, local, spec))]
        *arrays, amax, counts = per_shard(quantize, arguments, [*results, ((), ()), ((4,), ())])
        by_rows = Operand(arrays[2], arrays[3], Transposed(tilings[1])) if self.transposed else None
        return Operand(arrays[0], arrays[1], tilings[0], by_rows), Summary(amax, *counts)


def as_matrices(arrays: tuple[jax.Array, ...], rows: tuple[int, ...]) -> list[jax.Array]:
    """Reshape each array but a vector or a scalar to a matrix, whose rows had these axes."""
    return [x.reshape(math.prod(rows), -1) if x.ndim > 1 else x for x in arrays]


def rows_last(per_axis: tuple[Any, ...], lead: int) -> tuple[Any, ...]:
    """Transpose a shape, or its logical axes, so that the first `lead` entries go last."""
    return per_axis[lead:] + per_axis[:lead]
