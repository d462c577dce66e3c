"""The frame of a warp-specialized kernel, for a GPU and for Pallas's interpreter.

A *team* is a thread block of three warpgroups. Two consumers feed the tensor cores, and a producer
only starts the copies that fill their pipelines in shared memory. Pallas's interpreter runs one
thread at a time, so there a single consumer does all the work, and reads global memory.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from fp8train import compat
from fp8train.kernels.frames import THREADS, Frame, Launch, MosaicFrame, ShapeDtype, result_types

CONSUMERS = 2
CONSUMER_THREADS = CONSUMERS * THREADS
SLAB, SLAB_RUN = 8, 256  # the columns that four threads hold of a row; the longest side of a copy
# For each thread. Together the three warpgroups have all of a core's 65,536.
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 240, 24
_CORES = 132  # of an H100, for a call outside any mesh


def team_for(interpret: Any, *, paired: bool = False) -> "Team":
    """Choose a frame, as `frame_for` does. `paired` teams form clusters of two, to multicast."""
    return Team() if interpret is True else MosaicTeam(interpret or None, 1 + paired)


class Pipeline:
    """A ring of stages in shared memory, each of a few tiles, that pass from producer to consumers.

    Both sides pass a `count` of the stages that they have used so far.
    """

    def take(self, count: Any, parts: Sequence[Any]) -> Sequence[Any]:
        """Wait for a stage, and return its tiles. They are copies of `parts` of global memory."""
        return parts

    def put(self, count: Any, parts: Sequence[Any], shared: Any = False) -> None:
        """Start filling a stage. If `shared`, the first part is multicast to the whole cluster."""

    def release(self, count: Any, *, loaded: bool = False) -> None:
        """Give a stage back, once no matmul reads it. `loaded` says that threads have read it."""


class Team(Frame):
    """The operations of a warp-specialized kernel, as Pallas's interpreter runs them."""

    consumers = cluster_size = 1
    cores = 3  # so few that even a small test gives each team several tiles
    consumer: Any = 0  # this consumer's index in its team
    rank: Any = 0  # this team's index in its cluster

    def run(self, launch: Launch, roles: Any, arrays: Any, results: Any, **scratch: Any) -> Any:
        """Run `roles`, the producer and the consumer, on references to the arrays and results.

        The scratch `pipelines` maps names to a count of stages and the `ShapeDtype` of each tile.
        Both roles get those by name, and only the consumer gets the other scratch.
        """
        pipelines = dict.fromkeys(scratch.pop("pipelines"), Pipeline())
        consume = functools.partial(roles[1], **pipelines, **scratch)
        return self.launch(launch, consume, arrays, results)

    def accumulate(
        self, body: Callable[..., None], sums: Sequence[Array], *others: Array
    ) -> tuple[Any, ...]:
        """Run `body` on a reference to each array, and return their last values.

        The `sums` are accumulators for `mma`. Its matmuls are asynchronous, and awaited at the end.
        """
        return pl.run_state(lambda refs: body(*refs))((*map(self._accumulator, sums), *others))

    def mma(self, sums: Any, a: Any, b: Any) -> None:
        """Start `sums += a @ b`. Both are tiles in shared memory, or `a` is in registers."""
        sums[...] += lax.dot(*(x[...].astype(jnp.float32) for x in (a, b)), precision="highest")

    def read(self, sums: Any, *, pending: int) -> Array:
        """Return `sums`, once all matmuls but the last `pending` have finished."""
        return sums[...]

    def wait_for_mma(self, *, pending: int) -> None:
        """Wait for all matmuls but the last `pending`."""

    def opaque(self, number: Array) -> Array:
        """Return `number`, but keep the compiler from hoisting what depends on it out of a loop."""
        return lax.optimization_barrier(number)

    def pinned(self, tiles: Any) -> Any:
        """Return `tiles`, and make the compiler compute them before anything that follows.

        Left alone, the compiler moves arithmetic past the next matmul or wait. That costs either
        registers or the overlap.
        """
        if self.interpret:
            return tiles
        tiles = lax.optimization_barrier(tiles)
        compat.ptx("pmevent 1;")  # It only ticks a profiler's counter. ptxas moves nothing past it.
        return tiles

    def transposed(self, tile: Any) -> Any:
        return tile[...].T

    def product(self, a: Any, b: Any) -> Array:
        """Return `a @ b`, in float32."""
        zeros = self.full((a.shape[0], b.shape[1]), 0)
        return self.accumulate(lambda sums: self.mma(sums, a, b), [zeros])[0]

    def arrive(self, barriers: Any, index: Any) -> None:
        """Arrive at one of the barriers between the consumers."""

    def wait(self, barriers: Any, index: Any) -> None:
        """Wait until that barrier has had all its arrivals."""

    def exchange(self, rows: Array, tiles: Any, barriers: Any, count: Any, columns: Any) -> Any:
        """Put each consumer's `rows` into one tile, and return some of its `columns` for a matmul.

        There are two `tiles` and two `barriers`, which are used in turn.
        """
        return rows

    def own(self, tiles: Any) -> Any:
        """Return this consumer's tile, of scratch that has one for each consumer."""

    def copy_out(self, parts: Sequence[Array], result: Any, staged: Any) -> None:
        """Write tiles side by side to global memory, while work goes on.

        They pass through the `staged` tile of shared memory, once the last copy has left it.
        """
        result[...] = jnp.hstack(parts).astype(result.dtype)

    def slabs(self, rows: int, columns: int) -> Any:
        """Declare each consumer's shared memory for `add_slabs`."""

    def add_slabs(self, x: Array, sums: Any, corner: tuple[Any, Any], staged: Any) -> None:
        """Add a float32 tile to a matrix in global memory, at this row and column.

        `sums` holds that matrix in slabs of `SLAB` columns, each cut into runs of `SLAB_RUN`
        values. Threads can then store the tile with no swizzle, whose addresses take registers.
        """
        target = _slabs_at(sums, corner, x.shape)
        target[...] += x.reshape(len(x), -1, SLAB).swapaxes(0, 1).reshape(target.shape)

    def _accumulator(self, x: Array) -> Any:
        return x


@dataclass(frozen=True)
class MosaicPipeline(Pipeline):
    """A pipeline on a GPU. Each stage has a barrier for its filling, and one for its release."""

    gpu: Any
    stages: int
    tiles: Sequence[Any]
    filled: Any
    emptied: Any

    def take(self, count: Any, parts: Sequence[Any]) -> Sequence[Any]:
        stage = self._stage(count)
        self.gpu.barrier_wait(self.filled.at[stage])
        return [tile.at[stage] for tile in self.tiles]

    def put(self, count: Any, parts: Sequence[Any], shared: Any = False) -> None:
        stage = self._stage(count)
        self.gpu.barrier_wait(self.emptied.at[stage])

        def copy(index: int, axis: str | None = None) -> None:
            ends = (parts[index], self.tiles[index].at[stage], self.filled.at[stage])
            self.gpu.copy_gmem_to_smem(*ends, collective_axes=axis)

        if isinstance(shared, bool):
            copy(0, "cluster" if shared else None)
        else:
            lax.cond(shared, lambda: copy(0, "cluster"), lambda: copy(0))
        for index in range(1, len(parts)):
            copy(index)

    def release(self, count: Any, *, loaded: bool = False) -> None:
        if loaded:  # It also lines up the warps, of which one alone signals a cluster's barrier.
            self.gpu.commit_smem()
        self.gpu.barrier_arrive(self.emptied.at[self._stage(count)])

    def _stage(self, count: Any) -> Any:
        return count % self.stages if isinstance(count, int) else lax.rem(count, self.stages)


class MosaicTeam(MosaicFrame, Team):
    """The same operations on a GPU, or in Mosaic's own interpreter."""

    consumers = CONSUMERS

    def __init__(self, interpret: Any, cluster_size: int, cores: int = _CORES) -> None:
        super().__init__(interpret)
        self.cluster_size = cluster_size
        card = jax.sharding.get_abstract_mesh().abstract_device
        self.cores = 4 if interpret else (card and card.num_cores) or cores

    def run(self, launch: Launch, roles: Any, arrays: Any, results: Any, **scratch: Any) -> Any:
        gpu, (produce, consume), rings = self.gpu, roles, scratch["pipelines"]

        def body(*refs: Any, pipelines: Any, **own: Any) -> None:
            named = {key: MosaicPipeline(gpu, rings[key][0], *x) for key, x in pipelines.items()}
            every = [(x, stage) for x in named.values() for stage in range(x.stages)]

            @pl.when(self.consumer < CONSUMERS)
            def _() -> None:
                gpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
                for pipeline, stage in every:
                    pipeline.release(stage)
                consume(*refs, **named, **own)
                gpu.wait_smem_to_gmem(0)

            @pl.when(self.consumer == CONSUMERS)
            def _() -> None:
                gpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
                produce(*refs, **named)
                # A team must outlive the last arrivals from the other team of its cluster.
                for pipeline, stage in every:
                    gpu.barrier_wait(pipeline.emptied.at[stage])

        scratch["pipelines"] = {name: self._memory(*x) for name, x in rings.items()}
        return self._start(launch, body, arrays, results, **scratch)

    def _start(self, launch: Launch, body: Any, arrays: Any, results: Any, **scratch: Any) -> Any:
        """Run `body` in each of three warpgroups, which share the scratch."""
        # Unlike `gpu.kernel`, Pallas's own lets a kernel write to an array that exists already.
        sums = []
        if launch.zeroed:  # With no barrier, XLA makes all layers' zeros at once, and keeps them.
            zero, arrays = lax.optimization_barrier((jnp.zeros((), results[-1][1]), arrays))
            sums = [jax.new_ref(jnp.broadcast_to(zero, results[-1][0]))]

        def scoped(*refs: Any) -> None:
            pl.run_scoped(
                functools.partial(body, *refs, *sums), collective_axes="consumer", **scratch
            )

        mesh = self._mesh(launch)
        mesh |= {"cluster": (2,), "cluster_names": ("cluster",)} if self.cluster_size > 1 else {}
        kernel = pl.kernel(
            scoped,
            out_type=result_types(arrays, results[: len(results) - len(sums)]),
            mesh=self.gpu.Mesh(num_threads=CONSUMERS + 1, thread_name="consumer", **mesh),
            # No thread loads what it has stored, and each store lies between a wait and a commit.
            compiler_params=self._options(approx_math=True, unsafe_no_auto_barriers=True),
            interpret=self.interpret or False,
            name=launch.name,
        )
        with launch.pace.scope():
            return *kernel(*arrays), *map(jax.freeze, sums)

    @property
    def consumer(self) -> Any:
        return lax.axis_index("consumer")

    @property
    def rank(self) -> Any:
        return lax.axis_index("cluster")

    def mma(self, sums: Any, a: Any, b: Any) -> None:
        self.gpu.wgmma(sums, a, b)

    def read(self, sums: Any, *, pending: int) -> Array:
        return self.gpu.wgmma_accumulator_load(sums, wait_n=pending)

    def wait_for_mma(self, *, pending: int) -> None:
        self.gpu.wgmma_wait(pending)

    def transposed(self, tile: Any) -> Any:
        return tile.transpose((1, 0))

    def arrive(self, barriers: Any, index: Any) -> None:
        self.gpu.barrier_arrive(barriers.at[index])

    def wait(self, barriers: Any, index: Any) -> None:
        self.gpu.barrier_wait(barriers.at[index])

    def exchange(self, rows: Array, tiles: Any, barriers: Any, count: Any, columns: Any) -> Any:
        # A consumer that has passed this barrier knows that the other is done with the other tile.
        stage = lax.rem(count, 2)
        tiles[stage, pl.ds(self.consumer * len(rows), len(rows))] = rows
        self.gpu.commit_smem()
        self.arrive(barriers, stage)
        self.wait(barriers, stage)
        return tiles.at[stage, :, columns]

    def own(self, tiles: Any) -> Any:
        return tiles.at[self.consumer]

    def copy_out(self, parts: Sequence[Array], result: Any, staged: Any) -> None:
        self.gpu.wait_smem_to_gmem(0, wait_read_only=True)
        for at, x in enumerate(parts):
            staged[:, pl.ds(at * x.shape[1], x.shape[1])] = x.astype(staged.dtype)
        self.gpu.commit_smem()
        self.gpu.copy_smem_to_gmem(staged, result)

    def slabs(self, rows: int, columns: int) -> Any:
        return self.gpu.SMEM((CONSUMERS, columns // SLAB, rows, SLAB), jnp.float32)

    def add_slabs(self, x: Array, sums: Any, corner: tuple[Any, Any], staged: Any) -> None:
        target = _slabs_at(sums, corner, x.shape)
        self.gpu.wait_smem_to_gmem(0, wait_read_only=True)
        for at in range(x.shape[1] // SLAB):
            staged[at] = x[:, at * SLAB : (at + 1) * SLAB]
        if self.interpret:  # Mosaic's interpreter has no copy that adds.
            target[...] += staged[...].reshape(target.shape)
        else:
            self.gpu.commit_smem()
            self.gpu.copy_smem_to_gmem(staged.reshape(target.shape), target, reduction_op="add")

    def _accumulator(self, x: Array) -> Any:
        return self.gpu.ACC.init(x)

    def _memory(self, stages: int, tiles: Sequence[ShapeDtype], **emptying: Any) -> Any:
        """Declare a pipeline's tiles and barriers. Matrices are swizzled for the tensor cores."""
        gpu = self.gpu
        emptying |= {"num_arrivals": self.consumers, "num_barriers": stages}
        memory = [
            self.shared((stages, *shape), dtype, shape[-1])
            if len(shape) == 2
            else gpu.SMEM((stages, *shape), dtype)
            for shape, dtype in tiles
        ]
        emptied = gpu.Barrier(**emptying)
        if self.cluster_size > 1:
            emptied = gpu.ClusterBarrier(collective_axes=("cluster",), **emptying)
        return memory, gpu.Barrier(num_arrivals=len(tiles), num_barriers=stages), emptied


def _slabs_at(sums: Any, corner: tuple[Any, Any], shape: tuple[int, ...]) -> Any:
    rows = SLAB_RUN // SLAB  # in a run
    slabs = pl.ds(lax.div(corner[1], SLAB), shape[1] // SLAB)
    return sums.at[slabs, pl.ds(lax.div(corner[0], rows), shape[0] // rows)]
