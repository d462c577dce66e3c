"""Running a casting kernel on each device's shard, and joining what they measured."""

import math
from dataclasses import dataclass
from typing import Any

import jax

from fp8train.kernels import cast, tiles
from fp8train.kernels.choice import Kernels
from fp8train.kernels.kernel import Kernel
from fp8train.kernels.rounding import Cast
from fp8train.numerics.formats import Format
from fp8train.parallel.layout import Axes
from fp8train.parallel.manual import mesh_axes_of, per_shard, shard_shape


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

    def run(self, kernel: Kernel, *arguments: tuple[jax.Array, Axes], **options: Any) -> Any:
        """Run a casting kernel on each shard. Returns a `Cast`, or the amax if `scale` is None.

        The kernel takes each array but a vector as a matrix.
        """
        shape, lead, both_ways = self.shape, self.lead, self.both_ways
        axes = (None,) * (len(shape) - len(self.axes)) + self.axes
        local, split = shard_shape(shape, axes), mesh_axes_of(shape, axes)
        options |= {"fmt": self.fmt, "both_ways": both_ways}

        def call(scale: jax.Array | None, *arrays: jax.Array) -> Any:
            height = math.prod(local[:lead])
            matrices = (x.reshape(height, -1) if x.ndim > 1 else x for x in arrays)
            return self.kernels.run(kernel, *matrices, scale, **options)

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


def rows_last(per_axis: tuple[Any, ...], lead: int) -> tuple[Any, ...]:
    """Transpose a shape, or its logical axes, so that the first `lead` entries go last."""
    return per_axis[lead:] + per_axis[:lead]
