"""Makes operands for Blackwell's GEMMs on each device's shard: by a cast, or by a new layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fp8train.kernels import fp4_cast, tiles
from fp8train.kernels.block_cast import BOTH
from fp8train.kernels.cast import CastingKernel
from fp8train.kernels.fp4_cast import Scheme
from fp8train.kernels.microblocks import MicroBlocks
from fp8train.numerics import fp4
from fp8train.numerics.formats import E2M1
from fp8train.numerics.noise import hashed
from fp8train.numerics.observation import Summary
from fp8train.parallel.layout import Axes
from fp8train.parallel.manual import device_count, mesh_axes_of, per_shard, shard_shape, spec_of
from fp8train.precision.casting import BlockCasting, as_matrices, rows_last
from fp8train.precision.microscaling import micro_blocks
from fp8train.precision.operand import Operand, Swizzled

Copies = tuple[tuple[MicroBlocks, ...], Summary]


class _Place(NamedTuple):
    """Where one copy of a tensor lies on the mesh."""

    form: Swizzled
    shard: tuple[int, ...]
    spec: tuple[Any, ...]

    @classmethod
    def both(cls, shape: tuple[int, ...], axes: Axes, lead: int) -> list["_Place"]:
        """Place the copy for a dot over the tensor's columns, and that for one over its rows."""
        own = shape, shard_shape(shape, axes), tuple(spec_of(shape, axes))
        turned, shard, spec = (rows_last(x, lead) for x in own)
        other = cls(Swizzled(turned, len(shape) - lead, turned=True), shard, spec)
        return [cls(Swizzled(shape, lead), *own[1:]), other]

    @property
    def whole(self) -> bool:
        """Whether a shard is made of whole tiles, whose values pair up along its last axis."""
        sides = self.shard[: self.form.lead], self.shard[self.form.lead :]
        fits = tiles.fits(*map(math.prod, sides)) and self.shard[-1] % 2 == 0
        return fits and self.results[1][1] is not None

    @property
    def results(self) -> list[Any]:
        """The values and the scales, as `per_shard` wants them described."""
        scales = self.form.tiles.split(self.form.shape, self.shard, self.spec)
        return [((), jax.P(*self.spec)), ((), scales)]

    def arrays(self, copy: MicroBlocks) -> list[jax.Array]:
        """Give a shard's values and scales the tensor's axes."""
        grid = self.form.tiles.grid(self.shard)
        return [copy.values.reshape(*self.shard[:-1], -1), copy.scales.reshape(*grid, -1)]


def laid_out(operand: Operand, axes: Axes | None) -> Operand:
    """Lay out both copies of a tiled operand where it is stored, if its shards are whole tiles.

    NVFP4 then crosses the mesh in half the bytes, and no GEMM waits for its scales to be laid out.
    """
    if axes is None or not (tiling := operand.tiling):
        return operand
    shape, copies = operand.values.shape, (operand.over_columns(), operand.over_rows())
    places = _Place.both(shape, axes, tiling.lead)
    if not all(place.whole for place in places):
        return operand

    def one(copy: Operand, place: _Place) -> Operand:
        def local(values: jax.Array, scales: jax.Array) -> tuple[jax.Array, ...]:
            shard = copy._replace(values=values, scale_inv=scales)
            return tuple(place.arrays(micro_blocks(shard, over_rows=place.form.turned)))

        assert copy.tiling and copy.scale_inv is not None
        scales = copy.tiling.split(shape, places[0].shard, places[0].spec)
        found = per_shard(local, [(copy.values, axes), (copy.scale_inv, scales)], place.results)
        return Operand(found[0], found[1], place.form, overall=copy.overall)

    first, second = map(one, copies, places)
    return first._replace(by_rows=second)


@dataclass(frozen=True)
class MicroCasting(BlockCasting):
    """A request to cast one tensor to MXFP8. If `transposed`, there is a copy for either dot."""

    @property
    def places(self) -> list[_Place]:
        return _Place.both(self.shape, self.axes, self.lead)[: 1 + self.transposed]

    @property
    def serves(self) -> bool:
        return all(place.whole for place in self.places)

    def run(self, kernel: CastingKernel, *arguments: tuple[jax.Array, Axes], **options: Any) -> Any:
        """Run the kernel's counterpart on each shard. Returns an `Operand`, and its `Summary`."""
        ways = BOTH[: len(self.places)]

        def quantize(*matrices: jax.Array) -> Copies:
            found = self.kernels.run(kernel.in_microblocks, *matrices, ways=ways, **options)
            amax, *counts = found.summary()
            return found.copies, Summary(amax.max(), *(x.sum() for x in counts))

        return self._on_shards(quantize, arguments, [None] * len(ways))

    def _on_shards(self, quantize: Callable[..., Copies], arguments: Any, outers: list[Any]) -> Any:
        """Call `quantize` on each device's matrices. `outers` describes each copy's outer scale."""
        split, places = mesh_axes_of(self.shape, self.axes), self.places

        def local(*arrays: jax.Array) -> tuple[Any, ...]:
            copies, (amax, *counts) = quantize(*as_matrices(arrays, places[0].shard[: self.lead]))
            own: list[jax.Array] = []
            for place, copy in zip(places, copies, strict=True):
                own += place.arrays(copy) + ([] if copy.overall is None else [copy.overall[None]])
            return *own, lax.pmax(amax, split), lax.psum(jnp.stack(counts), split)

        copies = list(zip(places, outers, strict=True))
        results = [x for place, outer in copies for x in (*place.results, outer) if x]
        *arrays, amax, counts = per_shard(local, arguments, [*results, ((), ()), ((4,), ())])
        each = iter(arrays)
        first, *others = (
            Operand(next(each), next(each), place.form, overall=next(each) if outer else None)
            for place, outer in copies
        )
        return first._replace(by_rows=others[0] if others else None), Summary(amax, *counts)


@dataclass(frozen=True, kw_only=True)
class FP4Casting(MicroCasting):
    """A request to cast one tensor to NVFP4.

    Devices share an outer scale only if their shards meet in one GEMM. An all-reduce between the
    two kernels would have every cast wait for the network.
    """

    scheme: Scheme
    outer_scale: Callable[[jax.Array], jax.Array]  # from an amax
    gathered: Axes  # the tensor's axes in a GEMM
    draw: jax.Array  # a whole number, from which the random rounding's noise is made

    def run(self, kernel: CastingKernel, *arguments: tuple[jax.Array, Axes], **options: Any) -> Any:
        scheme = self.scheme if self.transposed else Scheme(None, False, self.scheme.stochastic)
        split, apart = mesh_axes_of(self.shape, self.axes), mesh_axes_of(self.shape, self.gathered)
        options |= {"rotated": scheme.rotated}

        def quantize(draw: jax.Array, *matrices: jax.Array) -> Copies:
            x, amaxes = self.kernels.run(kernel.survey, *matrices, **options)
            x = matrices[0] if x is None else x
            outer = self.outer_scale(lax.pmax(amaxes, tuple(a for a in split if a not in apart)))
            device = jnp.uint32(lax.axis_index(split) if split else 0)
            seeds = hashed(hashed(draw.astype(jnp.uint32)) + 2 * device + jnp.uint32([0, 1]))
            found, lost = self.kernels.run(fp4_cast.CAST, x, outer, seeds, scheme=scheme)
            pairs = zip(found, outer, strict=False)
            found = tuple(y._replace(overall=own) if y.fmt is E2M1 else y for y, own in pairs)
            size = jnp.float32(x.size)
            counts = (jnp.zeros(()), fp4.BLOCK * lost, size, -size * jnp.log2(outer[0]))
            return found, Summary(amaxes[0], *counts)

        outer = ((device_count(apart),), jax.P(apart or None))
        outers = [outer if fmt is E2M1 else None for fmt in scheme.formats]
        return self._on_shards(quantize, [(self.draw, ()), *arguments], outers)
