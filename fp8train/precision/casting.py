"""Running a casting kernel on each device's shard, and joining what they measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from fp8train.kernels import cast, tiles
from fp8train.kernels.rounding import Cast
from fp8train.numerics.formats import Format
from fp8train.sharding.layout import Axes
from fp8train.sharding.manual import mesh_axes_of, per_shard, shard_shape


@dataclass(frozen=True)
class Casting:
    """A cast that a matmul asks for."""

    scale: jax.Array
    fmt: Format
    axes: Axes  # of the result
    interpret: bool
    lead: int | None = None  # to have it transposed as well: how many axes make up its rows

    def plain(self, x: jax.Array) -> Cast:
        """Of a tensor that has no prologue."""
        kernels = (cast.cast, cast.cast_both_ways)
        return self.run(kernels, x.shape, (x, self.axes), interpret=self.interpret)

    def run(
        self,
        kernels: tuple[Callable[..., Cast], Callable[..., Cast]],
        shape: tuple[int, ...],
        *arguments: tuple[jax.Array, Axes],
        **options: Any,
    ) -> Cast:
        """`kernels` cast one way and both ways. The second takes the first argument as a matrix."""
        axes = (None,) * (len(shape) - len(self.axes)) + self.axes
        local, split, lead = shard_shape(shape, axes), mesh_axes_of(shape, axes), self.lead or 0
        height = math.prod(local[:lead])
        both_ways = self.lead is not None and tiles.fits(height, math.prod(local[lead:]))

        def on_device(x: jax.Array, *others: jax.Array) -> tuple[Any, ...]:
            x = x.reshape(height, -1) if both_ways else x
            found = kernels[both_ways](x, *others, fmt=self.fmt, **options).like(local)
            turned = jax.tree.map(lambda t: t.reshape(turn(local, lead)), found.transposed)
            amax, counts = jax.lax.pmax(found.amax, split), jax.lax.psum(found.counts, split)
            return (found.values, amax, counts, turned)[: len(results)]

        results = [(shape, axes), ((), ()), ((2,), ())]
        results += [(turn(shape, lead), turn(axes, lead))] * both_ways
        return Cast(*per_shard(on_device, [*arguments, (self.scale, ())], results))


def turn(per_axis: tuple[Any, ...], lead: int) -> tuple[Any, ...]:
    """A shape, or its logical axes, after a transpose: the first `lead` go last."""
    return per_axis[lead:] + per_axis[:lead]
