"""The operations in which a kernel is written, for a GPU and for Pallas's interpreter.

A kernel is written once, against a `Frame`. The base class serves the interpreter, which has no
shared memory, barriers or register layouts, so its methods that declare scratch return None.
`MosaicFrame` serves a GPU, where a warpgroup holds a tile in the tensor cores' (WGMMA) layout.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fp8train import compat
from fp8train.kernels.kernel import Pace
from fp8train.kernels.rounding import magnitude

THREADS = 128  # of a warpgroup

ShapeDtype = tuple[tuple[int, ...], Any]


class Launch(NamedTuple):
    """A kernel's name, its grid of thread blocks, and what the cost models need to know of it."""

    name: str
    grid: tuple[int, ...]
    pace: Pace
    cost: pl.CostEstimate | None = None
    zeroed: bool = False  # whether the last result starts as zeros, to which a `Team` adds


def frame_for(interpret: Any) -> "Frame":
    """Choose a frame. False compiles, True interprets, and any other value sets up Mosaic's own."""
    return Frame() if interpret is True else MosaicFrame(interpret or None)


def strided_layout(size: int) -> Any:
    """Return the register layout that deals a vector out to a warpgroup in the widest loads."""
    vector = max(n for n in (1, 2, 4, 8) if size % (n * THREADS) == 0)
    return compat.mosaic_gpu().Layout.WG_STRIDED((size,), vec_size=vector)


class Frame:
    """The operations of a kernel, as Pallas's interpreter runs them."""

    interpret: Any = True

    def launch(
        self, launch: Launch, body: Any, arrays: Any, results: Sequence[ShapeDtype], **scratch: Any
    ) -> Any:
        """Run `body` on references to the arrays and the results. Only a GPU passes `scratch`."""
        types, count = result_types(arrays, results), len(arrays)
        how: Any = {"grid": launch.grid, "name": launch.name, "cost_estimate": launch.cost}
        if launch.zeroed:
            arrays = (*arrays, jnp.zeros(*results[-1]))
            how["input_output_aliases"] = {count: len(types) - 1}

        def kernel(*refs: Any) -> None:
            body(*refs[:count], *refs[-len(types) :])

        # Mosaic's own interpreter has side effects, which remat and a mesh do not allow.
        with launch.pace.scope():
            return pl.pallas_call(kernel, types, interpret=True, **how)(*arrays)

    def block_index(self, axis: int) -> Array:
        return pl.program_id(axis)

    def shared(self, shape: tuple[int, ...], dtype: Any, run: int) -> Any:
        """Declare a tile of shared memory, of which `run` columns are read at one time."""

    def barrier(self, **counts: int) -> Any:
        """Declare barriers, with Mosaic's `num_arrivals` and `num_barriers`."""

    def union(self, *groups: list[Any]) -> Any:
        """Declare groups of tiles that occupy the same shared memory."""

    def vectors(self, count: int) -> Any:
        """Declare vectors of shared memory for `pack` and `unpack`."""

    def fetch(self, parts: list[Any], scratch: Any) -> Any:
        """Copy parts of global memory to shared memory. `scratch` is their tiles and a barrier."""
        return parts

    def fetch_one(self, choice: Array, parts: list[Any], scratch: Any) -> tuple[Any, Any]:
        """Fetch only `parts[choice]`. Returns a function that loads at an index, and the tile."""
        return lambda *at: lax.select_n(choice, *(part[at] for part in parts)), parts[0]

    def stash(self, x: Array, ref: Any) -> Callable[[], Array]:
        """Free the registers of `x` by writing it to `ref`. Returns a function that reloads it."""
        return lambda: x

    def pack(self, runs: Sequence[Array], vector: Any) -> Array:
        """Join runs of per-row or per-column values, so that each thread holds one of the 128."""
        return jnp.concatenate(runs)

    def unpack(self, values: Array, vector: Any) -> Callable[[Any, int], Array]:
        """Undo `pack`. Returns a function that loads a run, given its slice and its axis."""
        return lambda run, _: values[run.start : run.start + run.size]

    def load(self, ref: Any) -> Array:
        return ref[...]

    def load_vector(self, ref: Any, axis: int) -> Array:
        """Load a value for each row of a tile (axis 0), or for each column (axis 1)."""
        return ref[...]

    def broadcast(self, vector: Array, axis: int, shape: tuple[int, ...]) -> Array:
        return lax.broadcast_in_dim(vector, shape, [axis])

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        """Fill a float32 tile, or a vector that has a value for each of its rows."""
        return jnp.full(shape, value, jnp.float32)

    def iota(self, shape: tuple[int, ...], axis: int) -> Array:
        return lax.broadcasted_iota(jnp.int32, shape, axis)

    def abs(self, x: Array) -> Array:
        """Return `abs(x)` for a maximum that must show a NaN. A GPU's does, and a CPU's may not."""
        return magnitude(x) if self.interpret else jnp.abs(x)

    def sigmoid(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)

    def to_fp8(self, y: Array, dtype: Any) -> Array:
        """Round float32 to an FP8 type, and saturate. A GPU's cast does that, and XLA's not."""
        if self.interpret:
            largest = float(jnp.finfo(dtype).max)
            y = jnp.where(jnp.isnan(y), jnp.nan, jnp.clip(y, -largest, largest))
        return y.astype(dtype)

    def store_transposed(self, ref: Any, y: Array) -> None:
        """Round a float32 tile to the FP8 type of `ref`, and store its transpose."""
        ref[...] = self.to_fp8(y.T, ref.dtype)

    @contextlib.contextmanager
    def copying_out(self, staged: Sequence[Any], results: Sequence[Any]) -> Iterator[None]:
        """Copy tiles from shared to global memory, while the code inside the context runs."""
        yield


class MosaicFrame(Frame):
    """The same operations on a GPU, or in Mosaic's own interpreter."""

    def __init__(self, interpret: Any) -> None:
        self.gpu, self.interpret = compat.mosaic_gpu(), interpret
        self.layout = self.gpu.Layout.WGMMA

    def launch(self, launch: Launch, body: Any, arrays: Any, results: Any, **scratch: Any) -> Any:
        kernel = self.gpu.kernel(
            body,
            out_type=result_types(arrays, results),
            scratch_types=scratch,
            interpret=self.interpret,
            compiler_params=self._options(),
            **self._mesh(launch),
        )
        with launch.pace.scope():
            return kernel(*arrays)

    def block_index(self, axis: int) -> Array:
        return lax.axis_index(f"axis_{axis}")

    def shared(self, shape: tuple[int, ...], dtype: Any, run: int) -> Any:
        bits = jax.dtypes.itemsize_bits(dtype)
        swizzle = min(128, run * bits // 8)  # spreads a column over the memory's banks
        how = self.gpu.TilingTransform((8, 8 * swizzle // bits)), self.gpu.SwizzleTransform(swizzle)
        return self.gpu.SMEM(shape, dtype, transforms=how)

    def barrier(self, **counts: int) -> Any:
        return self.gpu.Barrier(**counts)

    def union(self, *groups: list[Any]) -> Any:
        return self.gpu.RefUnion(*groups) if all(groups) else groups

    def vectors(self, count: int) -> Any:
        return [self.gpu.SMEM((THREADS,), jnp.float32)] * count

    def fetch(self, parts: list[Any], scratch: Any) -> Any:
        tiles, arrived = scratch
        for part, tile in zip(parts, tiles, strict=True):
            self.gpu.copy_gmem_to_smem(part, tile, arrived)
        self.gpu.barrier_wait(arrived)
        return tiles

    def fetch_one(self, choice: Array, parts: list[Any], scratch: Any) -> tuple[Any, Any]:
        (tile,), arrived = scratch
        for index, part in enumerate(parts):
            copy = functools.partial(self.gpu.copy_gmem_to_smem, part, tile, arrived)
            pl.when(choice == index)(copy)
        self.gpu.barrier_wait(arrived)
        return lambda *at: self.load(tile.at[at]), tile

    def stash(self, x: Array, ref: Any) -> Callable[[], Array]:
        ref[...] = x
        return lambda: self.load(ref)

    def pack(self, runs: Sequence[Array], vector: Any) -> Array:
        for at, run in enumerate(runs):
            vector[pl.ds(at * len(run), len(run))] = run
        return vector[...]

    def unpack(self, values: Array, vector: Any) -> Callable[[Any, int], Array]:
        vector[...] = values
        return lambda run, axis: self.load_vector(vector.at[run], axis)

    def load(self, ref: Any) -> Array:
        return compat.load_tile(ref, self.layout)

    def load_vector(self, ref: Any, axis: int) -> Array:
        return compat.load_tile(ref, self.layout.reduce(1 - axis))

    def broadcast(self, vector: Array, axis: int, shape: tuple[int, ...]) -> Array:
        return self.gpu.layout_cast(super().broadcast(vector, axis, shape), self.layout)

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        layout = self.layout if len(shape) == 2 else self.layout.reduce(1)
        return self.gpu.layout_cast(super().full(shape, value), layout)

    def iota(self, shape: tuple[int, ...], axis: int) -> Array:
        return self.gpu.layout_cast(super().iota(shape, axis), self.layout)

    def sigmoid(self, x: Array) -> Array:
        """Use the approximate reciprocal, as XLA does. Mosaic's division is slow, and branches."""
        if self.interpret:
            return super().sigmoid(x)
        layout = self.layout if x.ndim == 2 else strided_layout(x.size)
        # The quarters are exact, and keep the reciprocal from being flushed to zero.
        return compat.ptx_of_each("rcp.approx.ftz.f32", jnp.exp(-x) * 0.25 + 0.25, layout) * 0.25

    def store_transposed(self, ref: Any, y: Array) -> None:
        transposed = self.gpu.layout_cast(y, self.gpu.Layout.WGMMA_TRANSPOSED)
        ref.transpose((1, 0))[...] = self.to_fp8(transposed, ref.dtype)

    @contextlib.contextmanager
    def copying_out(self, staged: Sequence[Any], results: Sequence[Any]) -> Iterator[None]:
        self.gpu.commit_smem()
        for tile, result in zip(staged, results, strict=True):
            self.gpu.copy_smem_to_gmem(tile, result)
        yield
        # When a thread block ends, another may take its shared memory.
        self.gpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _options(self, **more: Any) -> Any:
        return self.gpu.CompilerParams(lowering_semantics=self.gpu.LoweringSemantics.Lane, **more)

    def _mesh(self, launch: Launch) -> dict[str, Any]:
        names = tuple(f"axis_{axis}" for axis in range(len(launch.grid)))
        return {"grid": launch.grid, "grid_names": names, "kernel_name": launch.name}


def result_types(arrays: Sequence[Array], results: Sequence[ShapeDtype]) -> list[Any]:
    varying = jax.typeof(arrays[0]).manual_axis_type  # for a caller inside shard_map
    return [jax.ShapeDtypeStruct(*result, manual_axis_type=varying) for result in results]
