"""How a kernel's tiles move: on a GPU, and in Pallas's interpreter.

A kernel is written once against a `Frame`. A block is one warpgroup, and holds its values in the
tensor cores' layout: 64 rows at a time.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from fp8train import compat
from fp8train.kernels.pace import Pace

Stream = tuple[Any, Callable[[jax.Array], tuple[Any, ...]], tuple[Any, ...]]
"""An array's reference, the index of the block that each step reads, and a block's shape."""

_STAGES = 2  # A step's tiles arrive while the step before it computes.
_TEAM_STAGES = 3  # A team has a core to itself, so no other block fills its waits.
_FETCHER_REGISTERS = 40  # for each thread of the warpgroup that only starts a team's copies


def frame_for(interpret: Any) -> "Frame":
    """False compiles, True interprets, and anything else sets up Mosaic's own interpreter."""
    return Frame() if interpret is True else _Mosaic(interpret or None)


class Frame:
    """For Pallas's interpreter, which has no shared memory and no layouts."""

    def launch(
        self,
        body: Callable[..., None],
        arrays: Sequence[jax.Array],
        results: Sequence[tuple[tuple[int, ...], Any]],
        grid: tuple[int, ...],
        **scratch: Any,
    ) -> Any:
        """Run `body` on references to the arrays and the results. A GPU adds the `scratch`."""
        return pl.pallas_call(body, _types(arrays, results), grid=grid, interpret=True)(*arrays)

    def launch_teams(
        self,
        body: Callable[..., None],
        arrays: Sequence[jax.Array],
        result: tuple[tuple[int, ...], Any],
        grid: tuple[int, int],
        cost: pl.CostEstimate,
        **scratch: Any,
    ) -> jax.Array:
        """`launch`, where the warpgroups along the grid's second axis make one block: a team."""
        (shape,) = _types(arrays, [result])
        return pl.pallas_call(body, shape, grid=grid, cost_estimate=cost, interpret=True)(*arrays)

    def shared(self, shape: tuple[int, ...], dtype: Any, run: int) -> Any:
        """Scratch for a tile, of which `run` columns are read at one time."""

    def landing(self, tiles: list[Any]) -> Any:
        """Scratch for `fetch`."""

    def place(self, axis: int) -> jax.Array:
        return pl.program_id(axis)

    def fetch(self, parts: list[Any], landing: Any) -> Any:
        """References to these parts of global memory, which are quick to read."""
        return parts

    def fetch_one(self, choice: jax.Array, parts: list[Any], landing: Any) -> Callable[..., Any]:
        """Of `parts[choice]` alone. The result loads it, given a band and a strip."""
        return lambda *at: lax.select_n(choice, *(part[at] for part in parts))

    def fold(
        self, visit: Callable[..., Any], steps: jax.Array, streams: Sequence[Stream], carry: Any
    ) -> Any:
        """`carry = visit(step, *tiles, carry)` for each step, with a tile from each stream."""

        def tile(step: jax.Array, ref: Any, index: Any, shape: Any) -> Any:
            places = zip(index(step), shape, strict=True)
            return ref.at[tuple(at if n is None else pl.ds(at * n, n) for at, n in places)]

        def body(step: jax.Array, carry: Any) -> Any:
            return visit(step, *(tile(step, *stream) for stream in streams), carry)

        return lax.fori_loop(0, steps, body, carry)

    def fold_in_team(
        self,
        visit: Callable[..., Any],
        steps: jax.Array,
        streams: Sequence[Stream],
        around: Callable[[Callable[[Any], Any]], None],
        members: int,
    ) -> None:
        """`fold`, with tiles that a team shares. Each member runs `around`, on a function that
        takes the first carry and returns the last."""
        around(functools.partial(self.fold, visit, steps, streams))

    def dot_transposed(self, a: Any, b: Any) -> jax.Array:
        """`a @ b.T` of two fetched tiles, in float32."""
        return lax.dot(a[...], b[...].T, preferred_element_type=jnp.float32)

    def add_dot(self, total: jax.Array, a: jax.Array, b: Any) -> jax.Array:
        """`total + a @ b`, where `b` is a fetched tile."""
        return total + a.astype(jnp.float32) @ b[...].astype(jnp.float32)

    def load(self, ref: Any) -> jax.Array:
        return ref[...]

    def load_vector(self, ref: Any, axis: int) -> jax.Array:
        """One number for each row of a tile (axis 0), or for each column."""
        return ref[...]

    def spread(self, vector: jax.Array, axis: int, shape: tuple[int, int]) -> jax.Array:
        return lax.broadcast_in_dim(vector, shape, [axis])

    def full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        """A float32 tile, or a number for each of its rows."""
        return jnp.full(shape, value, jnp.float32)

    def indices(self, shape: tuple[int, int], axis: int) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, shape, axis)

    def store_transposed(self, ref: Any, x: jax.Array) -> None:
        ref[...] = x.T.astype(ref.dtype)

    @contextlib.contextmanager
    def sending(self, staged: Sequence[Any], results: Sequence[Any]) -> Iterator[None]:
        """Copy tiles out to global memory, while what is inside runs."""
        yield

    def send(self, values: Sequence[jax.Array], results: Sequence[Any], landing: Any) -> None:
        """Write whole tiles out, by way of those that `fetch` filled, which must be done with."""
        staged = landing[0][: len(results)] if landing else results
        for tile, value in zip(staged, values, strict=True):
            tile[...] = value.astype(tile.dtype)
        with self.sending(staged, results):
            pass


class _Mosaic(Frame):
    def __init__(self, interpret: Any) -> None:
        self.gpu, self.interpret = compat.mosaic_gpu(), interpret
        self.layout = self.gpu.Layout.WGMMA

    def launch(
        self, body: Any, arrays: Any, results: Any, grid: Any, trips: Any = (), **scratch: Any
    ) -> Any:
        elements = 0 if trips else math.prod(results[0][0])
        with Pace(128 * math.prod(grid), elements, 1, trips).scope():
            return self._kernel(body, arrays, results, grid, scratch)

    def launch_teams(
        self, body: Any, arrays: Any, result: Any, grid: Any, cost: Any, **scratch: Any
    ) -> jax.Array:
        team = {"num_threads": grid[1] + 1, "thread_name": "axis_1"}  # The last one fetches.
        steps = cost.flops / (2 * 128**3 * math.prod(grid)) * arrays[0].dtype.itemsize
        with Pace(128 * math.prod(grid), 0, 1, (steps,)).scope():
            return self._kernel(body, arrays, [result], grid[:1], scratch, **team)[0]

    def _kernel(
        self, body: Any, arrays: Any, results: Any, grid: Any, scratch: Any, **team: Any
    ) -> Any:
        return self.gpu.kernel(
            body,
            out_type=_types(arrays, results),
            scratch_types=scratch,
            grid=grid,
            grid_names=tuple(f"axis_{axis}" for axis in range(len(grid))),
            interpret=self.interpret,
            compiler_params=self.gpu.CompilerParams(
                lowering_semantics=self.gpu.LoweringSemantics.Lane
            ),
            **team,
        )(*arrays)

    def shared(self, shape: tuple[int, ...], dtype: Any, run: int) -> Any:
        return self.gpu.SMEM(shape, dtype, transforms=self._transforms(dtype, run))

    def landing(self, tiles: list[Any]) -> Any:
        return tiles, self.gpu.Barrier(num_arrivals=len(tiles))

    def place(self, axis: int) -> jax.Array:
        return lax.axis_index(f"axis_{axis}")

    def fetch(self, parts: list[Any], landing: Any) -> Any:
        tiles, arrived = landing
        for part, tile in zip(parts, tiles, strict=True):
            self.gpu.copy_gmem_to_smem(part, tile, arrived)
        self.gpu.barrier_wait(arrived)
        return tiles

    def fetch_one(self, choice: jax.Array, parts: list[Any], landing: Any) -> Callable[..., Any]:
        (tile,), arrived = landing
        for index, part in enumerate(parts):
            copy = functools.partial(self.gpu.copy_gmem_to_smem, part, tile, arrived)
            pl.when(choice == index)(copy)
        self.gpu.barrier_wait(arrived)
        return lambda *at: self.load(tile.at[at])

    def fold(self, visit: Any, steps: jax.Array, streams: Sequence[Stream], carry: Any) -> Any:
        return self.gpu.emit_pipeline(
            lambda step, *rest: visit(*step, *rest),
            grid=(steps,),
            in_specs=self._specs(streams),
            max_concurrent_steps=_STAGES,
            init_carry=carry,
        )(*(ref for ref, *_ in streams))

    def fold_in_team(
        self, visit: Any, steps: jax.Array, streams: Sequence[Stream], around: Any, members: int
    ) -> None:
        def fenced(step: tuple[jax.Array], *rest: Any) -> Any:
            carry = visit(*step, *rest)
            self.gpu.commit_smem()  # What threads have read must be ordered before the next copy.
            return carry

        self.gpu.emit_pipeline_warp_specialized(
            fenced,
            grid=(steps,),
            in_specs=self._specs(streams),
            max_concurrent_steps=_TEAM_STAGES,
            memory_registers=_FETCHER_REGISTERS,
            wg_axis="axis_1",
            num_compute_wgs=members,
            compute_context=around,
        )(*(ref for ref, *_ in streams))

    # Both dots wait for the tensor cores, so their tiles may be overwritten afterwards.
    def dot_transposed(self, a: Any, b: Any) -> jax.Array:
        def multiply(product: Any) -> jax.Array:
            self.gpu.wgmma(product, a, b.transpose((1, 0)))
            return product[...]

        return pl.run_scoped(multiply, self.gpu.ACC((a.shape[0], b.shape[0]), jnp.float32))

    def add_dot(self, total: jax.Array, a: jax.Array, b: Any) -> jax.Array:
        return pl.run_state(lambda sums: self.gpu.wgmma(sums, a, b))(self.gpu.ACC.init(total))

    def load(self, ref: Any) -> jax.Array:
        return compat.load_tile(ref, self.layout)

    def load_vector(self, ref: Any, axis: int) -> jax.Array:
        return compat.load_tile(ref, self.layout.reduce(1 - axis))

    def spread(self, vector: jax.Array, axis: int, shape: tuple[int, int]) -> jax.Array:
        return self.gpu.layout_cast(super().spread(vector, axis, shape), self.layout)

    def full(self, shape: tuple[int, ...], value: float) -> jax.Array:
        layout = self.layout if len(shape) == 2 else self.layout.reduce(1)
        return self.gpu.layout_cast(super().full(shape, value), layout)

    def indices(self, shape: tuple[int, int], axis: int) -> jax.Array:
        return self.gpu.layout_cast(super().indices(shape, axis), self.layout)

    def store_transposed(self, ref: Any, x: jax.Array) -> None:
        transposed = self.gpu.layout_cast(x, self.gpu.Layout.WGMMA_TRANSPOSED)
        ref.transpose((1, 0))[...] = transposed.astype(ref.dtype)

    @contextlib.contextmanager
    def sending(self, staged: Sequence[Any], results: Sequence[Any]) -> Iterator[None]:
        self.gpu.commit_smem()
        for tile, result in zip(staged, results, strict=True):
            self.gpu.copy_smem_to_gmem(tile, result)
        yield
        # When a block ends, another may take its shared memory.
        self.gpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _specs(self, streams: Sequence[Stream]) -> list[Any]:
        """A matrix's tiles are laid out for the tensor cores. A vector's stay as they are."""

        def spec(ref: Any, index: Any, shape: Any) -> Any:
            matrix = sum(size is not None for size in shape) > 1
            transforms = self._transforms(ref.dtype, shape[-1]) if matrix else ()
            return self.gpu.BlockSpec(shape, index, transforms=transforms)

        return [spec(*stream) for stream in streams]

    def _transforms(self, dtype: Any, run: int) -> tuple[Any, ...]:
        size = jnp.dtype(dtype).itemsize
        swizzle = min(128, run * size)  # spreads a column over the memory's banks
        return self.gpu.TilingTransform((8, swizzle // size)), self.gpu.SwizzleTransform(swizzle)


def _types(arrays: Sequence[jax.Array], results: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    varying = jax.typeof(arrays[0]).manual_axis_type  # for a caller inside shard_map
    return [jax.ShapeDtypeStruct(*result, manual_axis_type=varying) for result in results]
