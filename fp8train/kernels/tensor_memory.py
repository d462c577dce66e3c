"""The frame of a warp-specialized GEMM on Blackwell, for a GPU and for Pallas's interpreter.

Blackwell's tensor cores sum into *tensor memory*, which has 512 columns, and they apply block
scales themselves. A team's three warpgroups each have a role: one starts the copies into a
pipeline, one starts the matmuls, and one stores each finished tile while the next is summed.

Two accumulators of 256 columns would leave no room for the scales. So, as in CUTLASS, the two share
`CHUNK` columns. A tile's store reads those first, and the next tile's matmuls wait only for that.

| Barrier | Completes when | Is awaited by |
| --- | --- | --- |
| filled | a stage's copies have arrived | the multiplier |
| multiplied | a step's matmuls have finished | the multiplier, once it has started the next step |
| emptied | the multipliers of both teams have seen that | the fetcher |
| summed | the multiplier has seen a tile's last step finish | the storer |
| drained | the storer has read the shared columns, and all earlier tiles | the multiplier |

A barrier keeps only the parity of its phase, so no warp may fall two phases behind. None can, since
each completion follows from an arrival by all four warps of the role that awaited the one before.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, dtypes, lax
from jax.experimental import pallas as pl

from fp8train.kernels import microblocks
from fp8train.kernels.frames import Launch, ShapeDtype
from fp8train.kernels.gemm_jobs import Job, Jobs
from fp8train.kernels.teams import MosaicPipeline, MosaicTeam, Pipeline, Team
from fp8train.numerics.blocks import BLOCK

CHUNK = 64  # columns of results that the storer holds at one time
SCALE_LINES = 4  # A copy takes a tile of scales as so many lines of 128 bytes, which is quickest.
_PIECE_BYTES = 64  # of each row of results, in one copy to global memory
_PIPELINE_BYTES = 208 * 1024  # The rest of a core's 227 KiB stages the results.
_CORES = 148  # of a B200, for a call outside any mesh


class Problem(NamedTuple):
    """Where a GEMM reads and writes. Each function takes the kernel's references, and a `Job`."""

    parts: Callable[..., list[Any]]  # given a step too: what it reads of b, a, and their scales
    target: Callable[..., Any]  # the job's tile of the result
    finish: Callable[..., Callable[[Array], Array]]  # a function from sums to results


def tensor_team_for(interpret: Any) -> "TensorTeam":
    """Choose a frame, as `frame_for` does."""
    return TensorTeam() if interpret is True else _MosaicTensorTeam(interpret or None)


class TensorTeam(Team):
    """The roles of the GEMM, with their operations as Pallas's interpreter runs them.

    There, one thread multiplies a tile and then stores it, and reads global memory.
    """

    def run_gemm(
        self, launch: Launch, jobs: Jobs, problem: Problem, arrays: Any, dtype: Any, tiles: Any
    ) -> Array:
        """Run the GEMM. The third array is the jobs' table; `tiles` describes a step's `parts`."""

        def body(*refs: Any) -> None:
            def both(job: Job, sums: Any) -> None:
                self._multiply(jobs, problem, refs, _Memory(Pipeline(), sums), job)
                self._store(jobs, problem, refs, _Memory(Pipeline(), sums), job)

            unset = jnp.full((BLOCK, 2 * jobs.width - CHUNK), jnp.nan, jnp.float32)
            jobs.each(refs[2], lambda job: pl.run_state(functools.partial(both, job))(unset))

        return self.launch(launch, body, arrays, [(jobs.shape, dtype)])[0]

    def _multiply(
        self, jobs: Jobs, problem: Problem, refs: Any, memory: "_Memory", job: Job
    ) -> None:
        sums = memory.sums.at[:, pl.ds(_first_column(jobs, job), jobs.width)]
        self.wait(memory.drained, 0)

        def release(count: Array) -> None:
            self.wait(memory.multiplied, lax.rem(count, 2))
            memory.pipeline.release(count)

        @pl.loop(0, job.steps)
        def _(step: Array) -> None:
            count = job.done + step
            tiles = memory.pipeline.take(count, problem.parts(refs, job, step))
            self._start_matmul(sums, tiles, memory, count, step > 0)
            pl.when(step > 0)(lambda: release(count - 1))

        pl.when(job.steps > 0)(lambda: release(job.done + job.steps - 1))
        self.arrive(memory.summed, 0)

    def _store(self, jobs: Jobs, problem: Problem, refs: Any, memory: "_Memory", job: Job) -> None:
        target, finish = problem.target(refs, job), problem.finish(refs, job)
        first, chunks = _first_column(jobs, job), jobs.width // CHUNK
        shared = jnp.where(first == 0, chunks - 1, 0)  # the chunk that the next tile overwrites
        self.wait(memory.summed, 0)
        for turn in range(chunks):
            column = lax.rem(shared + turn, chunks) * CHUNK
            sums = self._read(memory.sums.at[:, pl.ds(first + column, CHUNK)])
            if turn == 0:
                self.arrive(memory.drained, 0)
            write = functools.partial(self._write, finish(sums), target, column, memory)
            pl.when(job.exists)(write)

    def _start_matmul(
        self, sums: Any, tiles: Sequence[Any], memory: "_Memory", count: Array, adds: Array
    ) -> None:
        """Start a step's matmul, which overwrites `sums` unless it `adds`."""
        b, a, *scales = (x[...] for x in tiles)
        b, a = (_dequantized(*side) for side in zip((b, a), scales or (None, None), strict=True))
        sums[...] = jnp.where(adds, sums[...], 0) + lax.dot(a, b.T, precision="highest")

    def _read(self, sums: Any) -> Array:
        return sums[...]

    def _write(self, x: Array, target: Any, column: Array, memory: "_Memory") -> None:
        """Write a chunk of results, from this column of `target` on."""
        target[:, pl.ds(column, CHUNK)] = x.astype(target.dtype)


class _Memory(NamedTuple):
    """A team's scratch. The interpreter has only the first two."""

    pipeline: Pipeline
    sums: Any
    scales: Any = ()  # in tensor memory: those of `b` and of `a`, for one step
    staged: Any = None  # two pieces of results, which take turns on their way out
    multiplied: Any = None  # two barriers, for even and for odd steps
    summed: Any = None
    drained: Any = None


class _MosaicTensorTeam(MosaicTeam, TensorTeam):
    consumers = 1  # Only the multiplier releases a stage.

    def __init__(self, interpret: Any) -> None:
        super().__init__(interpret, cluster_size=2, cores=_CORES)

    def run_gemm(
        self, launch: Launch, jobs: Jobs, problem: Problem, arrays: Any, dtype: Any, tiles: Any
    ) -> Array:
        gpu, stages = self.gpu, _PIPELINE_BYTES // sum(map(_bytes, tiles))

        def body(*refs: Any, ring: Any, held: Any, **scratch: Any) -> None:
            memory = _Memory(pipeline := MosaicPipeline(gpu, stages, *ring), *held, **scratch)

            def each_job(role: Callable[..., None]) -> None:
                jobs.each(refs[2], functools.partial(role, jobs, problem, refs, memory))

            @pl.when(self.consumer == 0)
            def _() -> None:
                each_job(self._fetch)
                # A team must outlive the last arrivals from the other team of its cluster.
                for stage in range(stages):
                    self.wait(pipeline.emptied, stage)

            @pl.when(self.consumer == 1)
            def _() -> None:
                for stage in range(stages):
                    pipeline.release(stage)
                each_job(self._multiply)
                self.wait(memory.drained, 0)

            @pl.when(self.consumer == 2)
            def _() -> None:
                self.arrive(memory.drained, 0)
                each_job(self._store)
                gpu.wait_smem_to_gmem(0)

        # An arrival at such a barrier fences the tensor cores' work, and lines up the four warps.
        ordered = {"orders_tensor_core": True}
        piece, layout = _PIECE_BYTES // jnp.dtype(dtype).itemsize, gpu.TMEMLayout.SCALES_LAYOUT
        scales = [
            gpu.TMEM((count * BLOCK, lines // SCALE_LINES * microblocks.RUN), kind, layout=layout)
            for (count, lines, _), kind in tiles[2:]
        ]
        return self._start(
            launch,
            body,
            arrays,
            [(jobs.shape, dtype)],
            ring=self._memory(stages, tiles, **ordered),
            # The sums come first, so that they start at an aligned column.
            held=(gpu.TMEM((BLOCK, 2 * jobs.width - CHUNK), jnp.float32), scales),
            staged=self.shared((2, BLOCK, piece), dtype, piece),
            multiplied=self.barrier(num_barriers=2, **ordered),
            summed=self.barrier(num_barriers=1, **ordered),
            drained=self.barrier(num_barriers=1, **ordered),
        )[0]

    def _fetch(self, jobs: Jobs, problem: Problem, refs: Any, memory: _Memory, job: Job) -> None:
        @pl.loop(0, job.steps)
        def _(step: Array) -> None:
            memory.pipeline.put(job.done + step, problem.parts(refs, job, step), job.span.shared)

    def _start_matmul(
        self, sums: Any, tiles: Sequence[Any], memory: _Memory, count: Array, adds: Array
    ) -> None:
        b, a, *scales = tiles
        # The scales have one place, as in DeepGEMM: a thread's copies and matmuls run in order.
        for tile, held in zip(scales, memory.scales, strict=True):
            self.gpu.async_copy_scales_to_tmem(tile.reshape(_swizzled_shape(tile.shape)), held)
        given = dict(zip(("b_scale", "a_scale"), memory.scales, strict=False))
        done = memory.multiplied.at[lax.rem(count, 2)]
        self.gpu.tcgen05_mma(sums, a, self.transposed(b), done, accumulate=adds, **given)

    def _read(self, sums: Any) -> Array:
        found = self.gpu.async_load_tmem(sums, layout=self.gpu.Layout.TCGEN05_TMEM_NATIVE)
        self.gpu.wait_load_tmem()
        return found

    def _write(self, x: Array, target: Any, column: Array, memory: _Memory) -> None:
        piece = memory.staged.shape[-1]
        # A thread holds a row, and stores 16 bytes of it at a time.
        in_runs = self.gpu.Layout.TCGEN05_TMEM_NATIVE(16 // target.dtype.itemsize)
        x = self.gpu.layout_cast(x.astype(target.dtype), in_runs)
        for at, left in enumerate(range(0, CHUNK, piece)):  # an even count, so they alternate
            staged = memory.staged.at[at % 2]
            self.gpu.wait_smem_to_gmem(1, wait_read_only=True)
            staged[...] = x[:, left : left + piece]
            self.gpu.commit_smem()
            self.gpu.copy_smem_to_gmem(staged, target.at[:, pl.ds(column + left, piece)])


def _first_column(jobs: Jobs, job: Job) -> Array:
    """Return where a job's accumulator starts in tensor memory."""
    return lax.rem(job.number, 2) * (jobs.width - CHUNK)


def _bytes(tile: ShapeDtype) -> int:
    return math.prod(tile[0]) * dtypes.itemsize_bits(tile[1]) // 8


def _swizzled_shape(lines: tuple[int, ...]) -> tuple[int, ...]:
    return lines[0], lines[1] // SCALE_LINES, 32, 16


def _dequantized(values: Array, lines: Array | None) -> Array:
    if lines is None:
        return values.astype(jnp.float32)
    scales = microblocks.unswizzled(lines.reshape(_swizzled_shape(lines.shape)))
    block = values.shape[1] // scales.shape[1]
    return values.astype(jnp.float32) * jnp.repeat(scales.astype(jnp.float32), block, axis=1)
