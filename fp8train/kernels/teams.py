"""The frame of a kernel that feeds the tensor cores: on a GPU, and in Pallas's interpreter.

A block is a *team*. Two warpgroups compute, its *members*, and a third only starts the copies that
fill their queues in shared memory. Pallas's interpreter runs one thread at a time, so there a
single member does the work of both, and reads global memory.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from fp8train import compat
from fp8train.kernels.frames import THREADS, Frame, MosaicFrame, result_types
from fp8train.kernels.pace import Pace

MEMBERS = 2
SLAB, SLAB_RUN = 8, 256  # the columns that four threads hold of a row; the longest side of a copy
# For each thread. Together the three warpgroups have all of a core's 65,536.
_MEMBERS_REGISTERS, _FETCHERS_REGISTERS = 240, 24
_CORES = 132  # of an H100, for a call outside any mesh

Tile = tuple[tuple[int, ...], Any]
"""A shape and a type."""


def team_for(interpret: Any, *, paired: bool = False) -> "Team":
    """As `frame_for`. If `paired`, two teams run side by side, and can share what they fetch."""
    return Team() if interpret is True else _MosaicTeam(interpret or None, 1 + paired)


class Launch(NamedTuple):
    """What a team's kernel is, beside its code."""

    name: str
    grid: tuple[int, ...]
    pace: Pace
    cost: pl.CostEstimate | None = None
    zeroed: bool = False  # whether its last result starts as zeros, to which teams add


class Queue:
    """Slots in shared memory, each with a few tiles, which are filled and taken in turn.

    The fetcher and each member count the slots that they have used, from 0.
    """

    def take(self, count: Any, parts: Sequence[Any]) -> Sequence[Any]:
        """Wait for the tiles that the fetcher has put there, which are these of global memory."""
        return parts

    def put(self, count: Any, parts: Sequence[Any], shared: Sequence[Any] = ()) -> None:
        """For each of the first parts, `shared` says whether both teams of a pair want it."""

    def release(self, count: Any, *, loaded: bool = False) -> None:
        """Give a slot back, once no matmul reads it. `loaded` says that threads have read it."""


class Team(Frame):
    """For Pallas's interpreter."""

    members = pairing = 1
    cores = 3  # so few that a small test has tile after tile

    def run(
        self,
        launch: Launch,
        fetch: Callable[..., None],
        compute: Callable[..., None],
        arrays: Sequence[jax.Array],
        results: Sequence[Tile],
        queues: Mapping[str, tuple[int, Sequence[Tile]]],
        **scratch: Any,
    ) -> Any:
        """Run both roles on references to the arrays and results, and on the named `queues`.

        Each queue has so many slots of such tiles. Only `compute` gets the `scratch`.
        """

        types, count = result_types(arrays, results), len(arrays)

        def body(*refs: Any) -> None:
            compute(
                *refs[:count], *refs[-len(types) :], **dict.fromkeys(queues, Queue()), **scratch
            )

        how: Any = {"grid": launch.grid, "name": launch.name, "cost_estimate": launch.cost}
        if launch.zeroed:
            arrays = (*arrays, jnp.zeros(*results[-1]))
            how["input_output_aliases"] = {count: len(types) - 1}
        with launch.pace.scope():
            return pl.pallas_call(body, types, interpret=True, **how)(*arrays)

    @property
    def member(self) -> Any:
        return 0

    @property
    def twin(self) -> Any:
        """Which team of its pair this is."""
        return 0

    def multiplying(
        self, body: Callable[..., None], sums: Sequence[jax.Array], *others: jax.Array
    ) -> tuple[Any, ...]:
        """Run `body` on a reference to each array, and return their last values.

        It can `add` products to the `sums`, which run beside it. They are all awaited at its end.
        """
        return pl.run_state(lambda refs: body(*refs))((*map(self._accumulator, sums), *others))

    def add(self, sums: Any, a: Any, b: Any) -> None:
        """Start `sums += a @ b`. Both are tiles in shared memory, or `a` is in registers."""
        sums[...] += lax.dot(*(x[...].astype(jnp.float32) for x in (a, b)), precision="highest")

    def read(self, sums: Any, *, pending: int) -> jax.Array:
        """Return `sums`, once all matmuls but the last `pending` have finished."""
        return sums[...]

    def finish(self, *, pending: int) -> None:
        """Wait for all matmuls but the last `pending`."""

    def fresh(self, number: jax.Array) -> jax.Array:
        """The same number, from which nothing is worked out before a loop and kept in registers."""
        return lax.optimization_barrier(number)

    def settled(self, tiles: Any) -> Any:
        """The same values, made before anything that follows.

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

    def product(self, a: Any, b: Any) -> jax.Array:
        """Return `a @ b`, in float32."""
        zeros = self.full((a.shape[0], b.shape[1]), 0)
        return self.multiplying(lambda sums: self.add(sums, a, b), [zeros])[0]

    def signals(self, count: int, senders: int) -> Any:
        """Scratch for barriers between the members."""

    def signal(self, signals: Any, index: Any) -> None:
        """Arrive at a barrier."""

    def heed(self, signals: Any, index: Any) -> None:
        """Wait until all senders have arrived at a barrier."""

    def joined(self, rows: jax.Array, tiles: Any, signals: Any, count: Any, columns: Any) -> Any:
        """Put each member's `rows` into one tile, and return some of its `columns` for a matmul.

        There are two `tiles` and two `signals`, which are used in turn.
        """
        return rows

    def own(self, tiles: Any) -> Any:
        """This member's, of scratch that has a tile for each."""

    def send(self, parts: Sequence[jax.Array], result: Any, staged: Any) -> None:
        """Write tiles side by side to global memory, while work goes on.

        They pass through the `staged` tile, once the earlier ones have left that.
        """
        result[...] = jnp.hstack(parts).astype(result.dtype)

    def slabs(self, rows: int, columns: int) -> Any:
        """Scratch for `add_slabs`, for each member."""

    def add_slabs(self, x: jax.Array, sums: Any, corner: tuple[Any, Any], staged: Any) -> None:
        """Add a float32 tile to a matrix in global memory, at this row and column.

        `sums` holds that matrix in slabs of `SLAB` columns, each cut into runs of `SLAB_RUN`
        values. Threads can then store the tile with no swizzle, whose addresses take registers.
        """
        target = _slabs_at(sums, corner, x.shape)
        target[...] += x.reshape(len(x), -1, SLAB).swapaxes(0, 1).reshape(target.shape)

    def _accumulator(self, x: jax.Array) -> Any:
        return x


@dataclass(frozen=True)
class _MosaicQueue(Queue):
    gpu: Any
    tiles: Sequence[Any]
    filled: Any
    emptied: Any

    @property
    def slots(self) -> int:
        return self.filled.shape[0]

    def take(self, count: Any, parts: Sequence[Any]) -> Sequence[Any]:
        slot = self._slot(count)
        self.gpu.barrier_wait(self.filled.at[slot])
        return [tile.at[slot] for tile in self.tiles]

    def put(self, count: Any, parts: Sequence[Any], shared: Sequence[Any] = ()) -> None:
        slot = self._slot(count)
        self.gpu.barrier_wait(self.emptied.at[slot])
        for index, (part, tile) in enumerate(zip(parts, self.tiles, strict=True)):

            def copy(axis: str | None, part: Any = part, tile: Any = tile) -> None:
                ends = (part, tile.at[slot], self.filled.at[slot])
                self.gpu.copy_gmem_to_smem(*ends, collective_axes=axis)

            if isinstance(both := shared[index] if index < len(shared) else False, bool):
                copy("twin" if both else None)
            else:
                lax.cond(both, lambda: copy("twin"), lambda: copy(None))

    def release(self, count: Any, *, loaded: bool = False) -> None:
        if loaded:  # It also lines up the warps, of which one alone signals a pair's barrier.
            self.gpu.commit_smem()
        self.gpu.barrier_arrive(self.emptied.at[self._slot(count)])

    def _slot(self, count: Any) -> Any:
        return count % self.slots if isinstance(count, int) else lax.rem(count, self.slots)


class _MosaicTeam(MosaicFrame, Team):
    members = MEMBERS

    def __init__(self, interpret: Any, pairing: int) -> None:
        super().__init__(interpret)
        self.pairing = pairing
        card = jax.sharding.get_abstract_mesh().abstract_device
        self.cores = 4 if interpret else (card and card.num_cores) or _CORES

    def run(
        self,
        launch: Launch,
        fetch: Any,
        compute: Any,
        arrays: Any,
        results: Any,
        queues: Any,
        **scratch: Any,
    ) -> Any:
        gpu = self.gpu

        def body(*refs: Any, memory: Any, **own: Any) -> None:
            named = {name: _MosaicQueue(gpu, *parts) for name, parts in memory.items()}
            every = [(queue, slot) for queue in named.values() for slot in range(queue.slots)]

            @pl.when(self.member < MEMBERS)
            def _() -> None:
                gpu.set_max_registers(_MEMBERS_REGISTERS, action="increase")
                for queue, slot in every:
                    queue.release(slot)
                compute(*refs, **named, **own)
                gpu.wait_smem_to_gmem(0)

            @pl.when(self.member == MEMBERS)
            def _() -> None:
                gpu.set_max_registers(_FETCHERS_REGISTERS, action="decrease")
                fetch(*refs, **named)
                # A team must outlive its twin's last signals to it.
                for queue, slot in every:
                    gpu.barrier_wait(queue.emptied.at[slot])

        # Unlike `gpu.kernel`, Pallas's own lets a kernel write to an array that exists already.
        sums = []
        if launch.zeroed:  # With no barrier, XLA makes all layers' zeros at once, and keeps them.
            zero, arrays = lax.optimization_barrier((jnp.zeros((), results[-1][1]), arrays))
            sums = [jax.new_ref(jnp.broadcast_to(zero, results[-1][0]))]
        scratch["memory"] = {name: self._queue(*queue) for name, queue in queues.items()}

        def scoped(*refs: Any) -> None:
            pl.run_scoped(
                functools.partial(body, *refs, *sums), collective_axes="member", **scratch
            )

        mesh = self._mesh(launch.grid, launch.name)
        mesh |= {"cluster": (2,), "cluster_names": ("twin",)} if self.pairing > 1 else {}
        kernel = pl.kernel(
            scoped,
            out_type=result_types(arrays, results[: len(results) - len(sums)]),
            mesh=gpu.Mesh(num_threads=MEMBERS + 1, thread_name="member", **mesh),
            # No thread loads what it has stored, and each store lies between a wait and a commit.
            compiler_params=self._options(approx_math=True, unsafe_no_auto_barriers=True),
            interpret=self.interpret or False,
            name=launch.name,
        )
        with launch.pace.scope():
            return *kernel(*arrays), *map(jax.freeze, sums)

    @property
    def member(self) -> Any:
        return lax.axis_index("member")

    @property
    def twin(self) -> Any:
        return lax.axis_index("twin")

    def add(self, sums: Any, a: Any, b: Any) -> None:
        self.gpu.wgmma(sums, a, b)

    def read(self, sums: Any, *, pending: int) -> jax.Array:
        return self.gpu.wgmma_accumulator_load(sums, wait_n=pending)

    def finish(self, *, pending: int) -> None:
        self.gpu.wgmma_wait(pending)

    def transposed(self, tile: Any) -> Any:
        return tile.transpose((1, 0))

    def signals(self, count: int, senders: int) -> Any:
        return self.gpu.Barrier(num_arrivals=senders, num_barriers=count)

    def signal(self, signals: Any, index: Any) -> None:
        self.gpu.barrier_arrive(signals.at[index])

    def heed(self, signals: Any, index: Any) -> None:
        self.gpu.barrier_wait(signals.at[index])

    def joined(self, rows: jax.Array, tiles: Any, signals: Any, count: Any, columns: Any) -> Any:
        # A member that has passed this barrier knows that the other is done with the other tile.
        slot = lax.rem(count, 2)
        tiles[slot, pl.ds(self.member * len(rows), len(rows))] = rows
        self.gpu.commit_smem()
        self.signal(signals, slot)
        self.heed(signals, slot)
        return tiles.at[slot, :, columns]

    def own(self, tiles: Any) -> Any:
        return tiles.at[self.member]

    def send(self, parts: Sequence[jax.Array], result: Any, staged: Any) -> None:
        self.gpu.wait_smem_to_gmem(0, wait_read_only=True)
        for at, x in enumerate(parts):
            staged[:, pl.ds(at * x.shape[1], x.shape[1])] = x.astype(staged.dtype)
        self.gpu.commit_smem()
        self.gpu.copy_smem_to_gmem(staged, result)

    def slabs(self, rows: int, columns: int) -> Any:
        return self.gpu.SMEM((MEMBERS, columns // SLAB, rows, SLAB), jnp.float32)

    def add_slabs(self, x: jax.Array, sums: Any, corner: tuple[Any, Any], staged: Any) -> None:
        target = _slabs_at(sums, corner, x.shape)
        self.gpu.wait_smem_to_gmem(0, wait_read_only=True)
        for at in range(x.shape[1] // SLAB):
            staged[at] = x[:, at * SLAB : (at + 1) * SLAB]
        if self.interpret:  # Mosaic's interpreter has no copy that adds.
            target[...] += staged[...].reshape(target.shape)
        else:
            self.gpu.commit_smem()
            self.gpu.copy_smem_to_gmem(staged.reshape(target.shape), target, reduction_op="add")

    def _accumulator(self, x: jax.Array) -> Any:
        return self.gpu.ACC.init(x)

    def _queue(self, slots: int, tiles: Sequence[Tile]) -> Any:
        """A matrix is laid out for the tensor cores. A vector stays as it is."""
        gpu, emptying = self.gpu, {"num_arrivals": MEMBERS, "num_barriers": slots}
        memory = [
            self.shared((slots, *shape), dtype, shape[-1])
            if len(shape) > 1
            else gpu.SMEM((slots, *shape), dtype)
            for shape, dtype in tiles
        ]
        emptied = gpu.Barrier(**emptying)
        if self.pairing > 1:
            emptied = gpu.ClusterBarrier(collective_axes=("twin",), **emptying)
        return memory, gpu.Barrier(num_arrivals=len(tiles), num_barriers=slots), emptied


def _slabs_at(sums: Any, corner: tuple[Any, Any], shape: tuple[int, ...]) -> Any:
    rows = SLAB_RUN // SLAB  # in a run
    slabs = pl.ds(lax.div(corner[1], SLAB), shape[1] // SLAB)
    return sums.at[slabs, pl.ds(lax.div(corner[0], rows), shape[0] // rows)]


def computing_threads(teams: int) -> int:
    return teams * MEMBERS * THREADS
