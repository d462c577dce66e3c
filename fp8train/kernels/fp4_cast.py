"""Casts a matrix to NVFP4, and its transpose to NVFP4 or MXFP8, as Blackwell's GEMMs read them.

The outer scales come from a pass before, which `survey` makes. This kernel then reads each value
once for both copies, and takes in the Hadamard transform and the stochastic rounding.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fp8train.kernels import cast, microblocks
from fp8train.kernels.block_cast import BOTH
from fp8train.kernels.frames import Frame, frame_for
from fp8train.kernels.kernel import Kernel, TrialInputs, fewer_rows
from fp8train.kernels.lines import SPAN, STARTS, Dealt, Lines, lines_for
from fp8train.kernels.micro_cast import MXCopy, largest, own_parts, results_of, staging, to_mxfp8
from fp8train.kernels.microblocks import ROWS, MicroBlocks
from fp8train.kernels.rounding import scaled
from fp8train.numerics import hadamard
from fp8train.numerics.formats import E2M1, E4M3, Format
from fp8train.numerics.fp4 import BLOCK
from fp8train.numerics.noise import hashed

SPREADERS = hashed(np.arange(1, BLOCK + 1, dtype=np.uint32)) | 1  # type: ignore[arg-type]
"""A value's noise is its block's hash times one of these. They are odd, so each is uniform."""

_SCALES = np.arange(128, dtype=np.uint8).view(E4M3.dtype).astype(np.float32)  # by their bytes
_COARSE = 192.0  # Beside it, a float32 keeps multiples of 2^-16.


class Scheme(NamedTuple):
    """How a tensor is rounded, whose copy along the rows is in NVFP4."""

    columns: Format | None  # of the other copy. MXFP8 is made from the rounded rows.
    rotated: bool = False  # whether the other copy takes the Hadamard transform
    stochastic: bool = False

    @property
    def formats(self) -> tuple[Format, ...]:
        return (E2M1, self.columns) if self.columns else (E2M1,)


class FP4Cast(NamedTuple):
    """The copies of a matrix, without their outer scales."""

    copies: tuple[MicroBlocks, ...]
    lost: Array  # how many of the rows' blocks are not all zeros, but have a scale of zero


class _Rounded(NamedTuple):
    values: Array  # packed
    scales: Array  # E4M3
    lost: Array  # 1 or 0 for each block


@dataclass(frozen=True)
class _Rounding:
    """Rounds the blocks of one copy, in the kernel or in its reference."""

    lines: Lines
    reciprocal: Callable[[Array], Array]
    scheme: Scheme
    copy: int
    factors: Any  # from `_factors`
    short: bool  # whether the matrix is bfloat16

    def __call__(self, values: Dealt, places: Callable[[], Array]) -> _Rounded:
        """`places` gives each block's number in the matrix, plus a seed."""
        frame, rotated = self.lines.frame, self.scheme.rotated and self.copy
        values = hadamard.butterflies(values) if rotated else values
        amax = largest(frame, values)
        scales = frame.to_fp8(scaled(amax, self.factors[self.copy, 1]), E4M3.dtype)
        gone = scales.astype(jnp.float32) == 0
        multiplier = jnp.where(gone, 0.0, self.reciprocal(scales) * self.factors[self.copy, 0])
        values = [x * multiplier for x in values]
        if self.scheme.stochastic:
            noise, pairs = hashed(places()), zip(values, SPREADERS, strict=True)
            values = [self.lines.at_random(x, noise * spreader) for x, spreader in pairs]
        elif self.short and not rotated:
            # Many such quotients lie halfway between two results, and must round to the even one.
            # This removes the error that the reciprocal has left in them.
            values = [self.lines.opaque(x + _COARSE) - _COARSE for x in values]
        return _Rounded(self.lines.to_fp4(values), scales, jnp.where(gone & (amax > 0), 1.0, 0.0))


def _factors(outer: Array, scheme: Scheme) -> Array:
    """Return, for each copy, what multiplies its values and what multiplies a block's amax."""
    inverse = jnp.float32([1, hadamard.GAIN if scheme.rotated else 1]) / outer
    return lax.optimization_barrier(jnp.stack([inverse, inverse / E2M1.largest], 1))


def _reciprocal(scales: Array) -> Array:
    return 1 / jnp.maximum(scales.astype(jnp.float32), E4M3.smallest)


def _looked_up(scales: Array) -> Array:
    """Do as `_reciprocal`, whose division XLA would only approximate on a GPU."""
    table = 1 / np.maximum(_SCALES, np.float32(E4M3.smallest))
    return jnp.asarray(table)[scales.view(jnp.uint8) & 0x7F]


def _cast(x: Array, outer: Array, seeds: Array, *, scheme: Scheme, interpret: Any) -> FP4Cast:
    source, frame = cast.tiled(x), frame_for(interpret)
    grid, lines = source.grid, lines_for(frame)
    copies = list(zip(BOTH, scheme.formats, strict=False))

    def body(ref: Any, factors: Any, outer: Any, seeds: Any, *outs: Any, **scratch: Any) -> None:
        fetched, at = scratch.get("fetched"), (frame.block_index(0), frame.block_index(1))
        fragments = list(source.fragments(frame, grid, [ref], fetched))
        tile = lines.tile(fragments, fetched and fetched[0][0], held=True)
        parts = [own_parts(outs[2 * n :], *copy, *at) for n, copy in enumerate(copies)]
        results = [values for values, _ in parts]
        staged, lost = scratch.get("staged", results), []

        def places(n: int, start: int) -> Array:
            width, count = x.shape[1 - n] // BLOCK, SPAN // BLOCK
            first = at[n] * ROWS * width + at[1 - n] * (ROWS // BLOCK) + start // BLOCK
            own = lines.iota(count, 0) * width + lines.iota(count, 1)
            return own + (first.astype(jnp.uint32) + seeds[n])

        for n, (way, fmt) in enumerate(copies):
            if fmt is E4M3:
                MXCopy(lines, tile, way, staged[n], parts[n][1])
                continue
            rounding, spans = _Rounding(lines, _reciprocal, scheme, n, factors, x.itemsize == 2), []
            for start in STARTS:
                values = lines.read(tile, way, start, BLOCK)
                found = rounding(values, functools.partial(places, n, start))
                staged[n][:, pl.ds(start // 2, SPAN // 2)] = found.values
                spans.append(found.scales.view(jnp.uint8))
                lost += [found.lost] * (n == 0)
                if scheme.columns is E4M3:
                    tile = lines.rewrite(tile, start, _restored(lines, found, outer[0]))
            lines.write_scales(parts[n][1], spans)
        with frame.copying_out(staged, results):
            outs[-1][at] = functools.reduce(jnp.add, lost).sum(axis=1).sum()

    *found, lost = frame.launch(
        grid.launch(_name(scheme)),
        body,
        (x, _factors(outer, scheme), outer, seeds),
        [*(own for copy in copies for own in results_of(x.shape, *copy)), (grid.shape, "float32")],
        fetched=grid.scratch(frame),
        staged=[staging(frame, fmt) for fmt in scheme.formats],
    )
    return FP4Cast(tuple(map(MicroBlocks, found[::2], found[1::2])), lost.sum())


def _name(scheme: Scheme) -> str:
    """Name the kernel, in `verify` and in a profile."""
    traits = {"_rotated": scheme.rotated, "_at_random": scheme.stochastic}
    traits["_and_mxfp8"] = scheme.columns is E4M3
    return "cast_to_nvfp4" + "".join(filter(traits.get, traits))


def _restored(lines: Lines, found: _Rounded, outer: Array) -> Dealt:
    """Return the values that `found` stands for. Under a power of two, bfloat16 holds them."""
    steps = found.scales.astype(jnp.float32) * outer
    return [x * steps for x in lines.from_fp4(found.values, BLOCK)]


def _reference(x: Array, outer: Array, seeds: Array, *, scheme: Scheme) -> FP4Cast:
    lines, factors, copies, lost = Lines(Frame()), _factors(outer, scheme), [], []
    for n, fmt in enumerate(scheme.formats):
        if fmt is E4M3:
            copies.append(to_mxfp8(x.T)[0])
            continue
        values = lines.dealt(x.T if n else x, BLOCK)
        places = jnp.arange(values[0].size, dtype=jnp.uint32).reshape(values[0].shape) + seeds[n]
        rounding = _Rounding(lines, _looked_up, scheme, n, factors, x.itemsize == 2)
        found = rounding(values, places.copy)
        scales = microblocks.swizzled(found.scales.view(jnp.uint8))
        copies.append(MicroBlocks(found.values, scales))
        lost.append(found.lost.sum())
        if scheme.columns is E4M3:
            x = lines.merged(_restored(lines, found, outer[0]))
    return FP4Cast(tuple(copies), lost[0])


def _trial_inputs(most: int, x: Any, *_: Any, scheme: Scheme) -> TrialInputs:
    """Choose outer scales that suit normal values."""
    outer = np.array([16 if scheme.columns is E4M3 else 11, 13], np.float32) / 2**12
    return (*fewer_rows(most, x)[0], outer, np.array([7, 2**31 + 5], np.uint32)), {"scheme": scheme}


def _compared(found: FP4Cast) -> list[Array]:
    return [*(copy.dequantized() for copy in found.copies), found.lost]


CAST = Kernel("cast to NVFP4", _cast, _reference, _trial_inputs, 1e-4, compared=_compared)
"""Takes a matrix, and each copy's outer scale and uint32 seed. Returns an `FP4Cast`."""
