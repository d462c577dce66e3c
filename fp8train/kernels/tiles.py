"""Casts a matrix to FP8 tile by tile, and writes it both as it lies and transposed.

An FP8 GEMM reads each operand along its contracted axis, so every tensor is needed both ways.
A block copies one tile into shared memory, turns it in registers, and copies two tiles out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from fp8train import compat
from fp8train.kernels.rounding import Cast, Tally, saturate
from fp8train.numerics.formats import Format

HEIGHT, WIDTH = 128, 128
_STRIP = 64  # columns in registers at one time
_BAND = 64  # rows in registers at one time: those of a tensor core's layout


def fits(height: int, width: int) -> bool:
    return height % HEIGHT == 0 and width % WIDTH == 0


@dataclass(frozen=True)
class Inputs:
    """What an element of the result is made from, in the order that `produce` takes them."""

    matrix: jax.Array
    parts: int = 1  # matrices that lie side by side in it, each shaped like the result
    by_row: Sequence[jax.Array] = ()  # float32 vectors
    by_column: Sequence[jax.Array] = ()


def cast_tiles(
    produce: Callable[..., jax.Array], inputs: Inputs, scale: jax.Array, fmt: Format, interpret: Any
) -> Cast:
    """Quantize what the elementwise `produce` gives, in float32, for float32 arguments."""
    height, width = len(inputs.matrix), inputs.matrix.shape[1] // inputs.parts
    grid = (height // HEIGHT, width // WIDTH)
    frame = _Interpreted() if interpret else _Mosaic()

    def fused_cast_transpose(matrix: Any, *refs: Any) -> None:
        *vectors, scale_ref, out, out_t, statistics = refs[: len(refs) - frame.scratch]
        i, j = frame.place()
        rows, columns = pl.ds(i * HEIGHT, HEIGHT), pl.ds(j * WIDTH, WIDTH)
        parts = [matrix.at[rows, pl.ds(p * width + j * WIDTH, WIDTH)] for p in range(inputs.parts)]
        results = (out.at[rows, columns], out_t.at[columns, rows])
        tiles, staged, staged_t = frame.enter(parts, results, refs[len(refs) - frame.scratch :])
        multiplier, tally = scale_ref[0], None
        for top in range(0, HEIGHT, _BAND):
            for left in range(0, WIDTH, _STRIP):
                band, strip = pl.ds(top, _BAND), pl.ds(left, _STRIP)
                spans = [(0, pl.ds(i * HEIGHT + top, _BAND))] * len(inputs.by_row)
                spans += [(1, pl.ds(j * WIDTH + left, _STRIP))] * len(inputs.by_column)
                y = produce(
                    *(frame.load(tile.at[band, strip]).astype(jnp.float32) for tile in tiles),
                    *(
                        frame.spread(v.at[at], axis)
                        for v, (axis, at) in zip(vectors, spans, strict=True)
                    ),
                )
                scaled = saturate(y, multiplier, fmt)
                staged[band, strip] = scaled.astype(fmt.dtype)
                frame.store_transposed(staged_t.at[strip, band], scaled)
                tally = Tally.of(y, multiplier, fmt).reduce(axis=1).merge(tally)
        frame.leave((staged, staged_t), results)
        assert tally
        for place, total in enumerate(tally.reduce()):
            statistics[place, i, j] = total

    arrays = (inputs.matrix, *inputs.by_row, *inputs.by_column, scale.reshape(1))
    varying = jax.typeof(inputs.matrix).manual_axis_type
    shapes = (((height, width), fmt.dtype), ((width, height), fmt.dtype), ((3, *grid), "float32"))
    types = [jax.ShapeDtypeStruct(*shape, manual_axis_type=varying) for shape in shapes]
    values, transposed, seen = frame.kernel(fused_cast_transpose, types, grid, inputs)(*arrays)
    return Cast(values, seen[0].max(), seen[1:].sum((1, 2)), transposed)


class _Mosaic:
    """How tiles move on a GPU."""

    scratch = 4

    def __init__(self) -> None:
        self.gpu = compat.mosaic_gpu()

    def kernel(self, body: Any, types: Any, grid: tuple[int, int], inputs: Inputs) -> Any:
        gpu = self.gpu

        def shared(shape: tuple[int, int], dtype: Any, run: int) -> Any:
            size = jnp.dtype(dtype).itemsize
            swizzle = min(128, run * size)  # spreads a column over the memory's banks
            transforms = (gpu.TilingTransform((8, swizzle // size)), gpu.SwizzleTransform(swizzle))
            return gpu.SMEM(shape, dtype, transforms=transforms)

        scratch = (
            [shared((HEIGHT, WIDTH), inputs.matrix.dtype, _STRIP)] * inputs.parts,
            shared((HEIGHT, WIDTH), types[0].dtype, _STRIP),
            shared((WIDTH, HEIGHT), types[0].dtype, _BAND),
            gpu.Barrier(num_arrivals=inputs.parts),
        )
        params = gpu.CompilerParams(lowering_semantics=gpu.LoweringSemantics.Lane)
        return gpu.kernel(
            body,
            out_type=types,
            scratch_types=scratch,
            grid=grid,
            grid_names=("band", "strip"),
            compiler_params=params,
        )

    def place(self) -> tuple[Any, Any]:
        return lax.axis_index("band"), lax.axis_index("strip")

    def enter(self, parts: list[Any], results: Any, scratch: Any) -> Any:
        tiles, staged, staged_t, arrived = scratch
        for part, tile in zip(parts, tiles, strict=True):
            self.gpu.copy_gmem_to_smem(part, tile, arrived)
        self.gpu.barrier_wait(arrived)
        return tiles, staged, staged_t

    def load(self, ref: Any) -> jax.Array:
        return compat.load_tile(ref, self.gpu.Layout.WGMMA)

    def spread(self, ref: Any, axis: int) -> jax.Array:
        layout = self.gpu.Layout.WGMMA
        vector = compat.load_tile(ref, layout.reduce(1 - axis))
        return self.gpu.layout_cast(lax.broadcast_in_dim(vector, (_BAND, _STRIP), [axis]), layout)

    def store_transposed(self, ref: Any, x: jax.Array) -> None:
        turned = self.gpu.layout_cast(x, self.gpu.Layout.WGMMA_TRANSPOSED)
        self.gpu.transpose_ref(ref, (1, 0))[...] = turned.astype(ref.dtype)

    def leave(self, staged: Any, results: Any) -> None:
        self.gpu.commit_smem()
        for tile, result in zip(staged, results, strict=True):
            self.gpu.copy_smem_to_gmem(tile, result)


class _Interpreted:
    """The same moves for Pallas's interpreter, which has no shared memory and no layouts."""

    scratch = 0

    def kernel(self, body: Any, types: Any, grid: tuple[int, int], inputs: Inputs) -> Any:
        return pl.pallas_call(body, types, grid=grid, interpret=True)

    def place(self) -> tuple[Any, Any]:
        return pl.program_id(0), pl.program_id(1)

    def enter(self, parts: list[Any], results: Any, scratch: Any) -> Any:
        return parts, *results

    def load(self, ref: Any) -> jax.Array:
        return ref[...]

    def spread(self, ref: Any, axis: int) -> jax.Array:
        return lax.broadcast_in_dim(ref[...], (_BAND, _STRIP), [axis])

    def store_transposed(self, ref: Any, x: jax.Array) -> None:
        ref[...] = x.T.astype(ref.dtype)

    def leave(self, staged: Any, results: Any) -> None:
        pass
