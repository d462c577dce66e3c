"""How a kernel's tiles move: on a GPU, and in Pallas's interpreter.

A kernel is written once against a `Frame`. A block is one warpgroup, and holds its values in the
tensor cores' layout: 64 rows at a time.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from fp8train import compat
from fp8train.kernels.pace import Pace
from fp8train.kernels.rounding import narrowed

THREADS = 128  # of a warpgroup


def frame_for(interpret: Any) -> "Frame":
    """False compiles, True interprets, and anything else sets up Mosaic's own interpreter."""
    return Frame() if interpret is True else MosaicFrame(interpret or None)


def sigmoid(x: jax.Array, layout: Any) -> jax.Array:
    """The logistic function of float32 values, from the approximate reciprocal that XLA takes too.

    Mosaic's own division is slower, and branches. An interpreter has None for the `layout`.
    """
    if layout is None:
        return jax.nn.sigmoid(x)
    # The quarters are exact, and keep the reciprocal from being flushed to zero.
    return compat.ptx_of_each("rcp.approx.ftz.f32", jnp.exp(-x) * 0.25 + 0.25, layout) * 0.25


class Frame:
    """For Pallas's interpreter, which has no shared memory and no layouts."""

    interpret: Any = True
    layout: Any = None

    def launch(
        self,
        body: Callable[..., None],
        arrays: Sequence[jax.Array],
        results: Sequence[tuple[tuple[int, ...], Any]],
        grid: tuple[int, ...],
        name: str,
        pace: Pace,
        **scratch: Any,
    ) -> Any:
        """Run `body` on references to the arrays and the results. A GPU adds the `scratch`."""
        call = pl.pallas_call(
            body, result_types(arrays, results), grid=grid, interpret=True, name=name
        )
        with pace.scope():
            return call(*arrays)

    def shared(self, shape: tuple[int, ...], dtype: Any, run: int) -> Any:
        """Scratch for a tile, of which `run` columns are read at one time."""

    def arrivals(self, count: int) -> Any:
        """Scratch for a barrier. With so many tiles, it makes the `landing` of a `fetch`."""

    def landing(self, tiles: list[Any]) -> Any:
        return tiles, self.arrivals(len(tiles))

    def place(self, axis: int) -> jax.Array:
        return pl.program_id(axis)

    def overlaid(self, *groups: list[Any]) -> Any:
        """Scratch for groups of tiles that start at one address."""

    def vectors(self, count: int) -> Any:
        """Scratch for `gathered` and `published`."""

    def fetch(self, parts: list[Any], landing: Any) -> Any:
        """References to these parts of global memory, which are quick to read."""
        return parts

    def parked(self, x: jax.Array, ref: Any) -> Callable[[], jax.Array]:
        """Free a value's registers by writing it over part of a fetched tile. Gives its loader."""
        return lambda: x

    def gathered(self, runs: Sequence[jax.Array], vector: Any) -> jax.Array:
        """Join the numbers for a tile's rows, or columns, so that each thread has one of 128."""
        return jnp.concatenate(runs)

    def published(self, numbers: jax.Array, vector: Any) -> Callable[[Any, int], jax.Array]:
        """The inverse of `gathered`. Returns the loader of a run, which takes its axis too."""
        return lambda run, _: numbers[run.start : run.start + run.size]

    def fetch_one(self, choice: jax.Array, parts: list[Any], landing: Any) -> tuple[Any, Any]:
        """Fetch `parts[choice]` alone. Returns a loader that takes an index, and the tile."""
        return lambda *at: lax.select_n(choice, *(part[at] for part in parts)), parts[0]

    def load(self, ref: Any) -> jax.Array:
        return ref[...]

    def load_vector(self, ref: Any, axis: int) -> jax.Array:
        """One number for each row of a tile (axis 0), or for each column."""
        return ref[...]

    def spread(self, vector: jax.Array, axis: int, shape: tuple[int, ...]) -> jax.Array:
        return lax.broadcast_in_dim(vector, shape, [axis])

    def full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        """A float32 tile, or a number for each of its rows."""
        return jnp.full(shape, value, jnp.float32)

    def indices(self, shape: tuple[int, ...], axis: int) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, shape, axis)

    def sigmoid(self, x: jax.Array) -> jax.Array:
        return sigmoid(x, None if self.interpret else self.layout)

    def narrowed(self, y: jax.Array, dtype: Any) -> jax.Array:
        """Round float32 values to an FP8 type, and saturate."""
        return narrowed(y, dtype, self.interpret)

    def store_transposed(self, ref: Any, y: jax.Array) -> None:
        """Round a float32 tile to the FP8 type of `ref`, and store its transpose."""
        ref[...] = self.narrowed(y.T, ref.dtype)

    @contextlib.contextmanager
    def sending(self, staged: Sequence[Any], results: Sequence[Any]) -> Iterator[None]:
        """Copy tiles out to global memory, while what is inside runs."""
        yield


class MosaicFrame(Frame):
    """For a GPU, and for Mosaic's own interpreter."""

    def __init__(self, interpret: Any) -> None:
        self.gpu, self.interpret = compat.mosaic_gpu(), interpret
        self.layout = self.gpu.Layout.WGMMA

    def launch(
        self, body: Any, arrays: Any, results: Any, grid: Any, name: str, pace: Pace, **scratch: Any
    ) -> Any:
        kernel = self.gpu.kernel(
            body,
            out_type=result_types(arrays, results),
            scratch_types=scratch,
            interpret=self.interpret,
            compiler_params=self._options(),
            **self._mesh(grid, name),
        )
        with pace.scope():
            return kernel(*arrays)

    def shared(self, shape: tuple[int, ...], dtype: Any, run: int) -> Any:
        return self.gpu.SMEM(shape, dtype, transforms=self._transforms(dtype, run))

    def arrivals(self, count: int) -> Any:
        return self.gpu.Barrier(num_arrivals=count)

    def place(self, axis: int) -> jax.Array:
        return lax.axis_index(f"axis_{axis}")

    def overlaid(self, *groups: list[Any]) -> Any:
        return self.gpu.RefUnion(*groups) if all(groups) else groups

    def vectors(self, count: int) -> Any:
        return [self.gpu.SMEM((THREADS,), jnp.float32)] * count

    def parked(self, x: jax.Array, ref: Any) -> Callable[[], jax.Array]:
        ref[...] = x
        return lambda: self.load(ref)

    def gathered(self, runs: Sequence[jax.Array], vector: Any) -> jax.Array:
        for at, run in enumerate(runs):
            vector[pl.ds(at * len(run), len(run))] = run
        return vector[...]

    def published(self, numbers: jax.Array, vector: Any) -> Callable[[Any, int], jax.Array]:
        vector[...] = numbers
        return lambda run, axis: self.load_vector(vector.at[run], axis)

    def fetch(self, parts: list[Any], landing: Any) -> Any:
        tiles, arrived = landing
        for part, tile in zip(parts, tiles, strict=True):
            self.gpu.copy_gmem_to_smem(part, tile, arrived)
        self.gpu.barrier_wait(arrived)
        return tiles

    def fetch_one(self, choice: jax.Array, parts: list[Any], landing: Any) -> tuple[Any, Any]:
        (tile,), arrived = landing
        for index, part in enumerate(parts):
            copy = functools.partial(self.gpu.copy_gmem_to_smem, part, tile, arrived)
            pl.when(choice == index)(copy)
        self.gpu.barrier_wait(arrived)
        return lambda *at: self.load(tile.at[at]), tile

    def load(self, ref: Any) -> jax.Array:
        return compat.load_tile(ref, self.layout)

    def load_vector(self, ref: Any, axis: int) -> jax.Array:
        return compat.load_tile(ref, self.layout.reduce(1 - axis))

    def spread(self, vector: jax.Array, axis: int, shape: tuple[int, ...]) -> jax.Array:
        return self.gpu.layout_cast(super().spread(vector, axis, shape), self.layout)

    def full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        layout = self.layout if len(shape) == 2 else self.layout.reduce(1)
        return self.gpu.layout_cast(super().full(shape, value), layout)

    def indices(self, shape: tuple[int, ...], axis: int) -> jax.Array:
        return self.gpu.layout_cast(super().indices(shape, axis), self.layout)

    def store_transposed(self, ref: Any, y: jax.Array) -> None:
        transposed = self.gpu.layout_cast(y, self.gpu.Layout.WGMMA_TRANSPOSED)
        ref.transpose((1, 0))[...] = self.narrowed(transposed, ref.dtype)

    @contextlib.contextmanager
    def sending(self, staged: Sequence[Any], results: Sequence[Any]) -> Iterator[None]:
        self.gpu.commit_smem()
        for tile, result in zip(staged, results, strict=True):
            self.gpu.copy_smem_to_gmem(tile, result)
        yield
        # When a block ends, another may take its shared memory.
        self.gpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _options(self, **more: Any) -> Any:
        return self.gpu.CompilerParams(lowering_semantics=self.gpu.LoweringSemantics.Lane, **more)

    def _mesh(self, grid: tuple[int, ...], name: str) -> dict[str, Any]:
        names = tuple(f"axis_{axis}" for axis in range(len(grid)))
        return {"grid": grid, "grid_names": names, "kernel_name": name}

    def _transforms(self, dtype: Any, run: int) -> tuple[Any, ...]:
        size = jnp.dtype(dtype).itemsize
        swizzle = min(128, run * size)  # spreads a column over the memory's banks
        return self.gpu.TilingTransform((8, swizzle // size)), self.gpu.SwizzleTransform(swizzle)


def result_types(arrays: Sequence[jax.Array], results: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    varying = jax.typeof(arrays[0]).manual_axis_type  # for a caller inside shard_map
    return [jax.ShapeDtypeStruct(*result, manual_axis_type=varying) for result in results]
