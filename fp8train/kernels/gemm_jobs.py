"""Shares the tiles of a grouped GEMM's result out among persistent teams.

Rows come in tiles of 128, and `ends` counts the tiles up to each group's last. A dense GEMM is one
group. Tiles past the last group give zeros, at no cost in FLOPs. A cluster's two teams work on
neighbouring rows, so that they can multicast the right operand.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, dtypes, lax
from jax.experimental import pallas as pl

from fp8train.kernels.frames import Launch
from fp8train.kernels.kernel import Pace
from fp8train.kernels.teams import Team
from fp8train.numerics.blocks import BLOCK

_NEIGHBOURS = 8  # pairs of tiles that run side by side, so that both operands stay in the L2 cache

# A collective holds some cores for a time. If each core had one team for the whole GEMM, those
# teams would start late, and take twice the time. So a long GEMM comes in several waves of teams.
_MOST_WAVES, _FEWEST_STEPS = 8, 96

NAMES = ("block_gemm", "block_gemm_by_group")
"""The names of the projection and of the weight gradient in a compiled program, on any card."""


class Span(NamedTuple):
    """The blocks of the operands that a team multiplies for one tile of results."""

    first: Any  # block along the contracted axis
    blocks: Array  # how many
    of_b: tuple[Array, ...]  # this team's leading index in `b`
    shared: Any  # whether the other team of the cluster has the same
    live: Any  # whether this team's rows belong to a group


class Job(NamedTuple):
    """The place of one tile of results, and its operands."""

    place: tuple[Array, ...]  # its group, if the result has that axis
    row: Array
    column: Array
    exists: Array  # False for the second team of a cluster, after an odd last tile
    span: Span
    steps: Array  # of `depth` contracted values each
    done: Array  # the steps of this team's earlier jobs
    number: Array  # how many of those there were


class Jobs:
    """The jobs of one GEMM, whose operands have the contracted axis last.

    If `b` is G x N x K, it is a projection: each tile of `a`'s rows meets its group's weight.
    If `b` is N x M, it is a weight gradient: each group has its own part of M, and its own result.
    """

    def __init__(self, team: Team, a: Array, b: Array, ends: Array, depth: int) -> None:
        self.team, self.a, self.b, self.depth = team, a, b, depth
        self.groups = ends.shape if b.ndim == 2 else ()  # the result's leading axes
        self.shape = (*self.groups, len(a), b.shape[-2])  # of the result
        self.width, self.rows = (2 - b.shape[-2] // BLOCK % 2) * BLOCK, len(a) // BLOCK
        self.table = jnp.pad(ends, (1, 0)) if self.groups else group_of(ends, self.rows)
        self._across = (pl.cdiv(self.rows, team.cluster_size), b.shape[-2] // self.width)
        self._count = math.prod(self.groups + self._across)
        self._steps = a.shape[1] / depth / math.prod(self.groups)  # of a job, on average
        self._abreast = min(team.cores // team.cluster_size, self._count)  # clusters in a wave
        rounds = pl.cdiv(self._count, self._abreast)
        waves = max(min(int(rounds * self._steps) // _FEWEST_STEPS, rounds // 2, _MOST_WAVES), 1)
        self._each = pl.cdiv(rounds, waves)  # jobs of one team

    def launch(self, threads: int, scales: Sequence[Array], dtype: Any) -> Launch:
        """Describe the launch. `threads` are those of one team that its `Pace` counts."""
        bits = sum(x.size * dtypes.itemsize_bits(x.dtype) for x in (self.a, self.b, *scales))
        moved = bits // 8 + math.prod(self.shape) * jnp.dtype(dtype).itemsize
        pairs = pl.cdiv(self._count, self._abreast * self._each) * self._abreast
        threads *= pairs * self.team.cluster_size
        pace = Pace(threads, trips=(self._count / pairs, self._steps))
        flops = 2 * self.a.size * self.shape[-1]
        cost = pl.CostEstimate(flops=flops, transcendentals=0, bytes_accessed=moved)
        return Launch(NAMES[bool(self.groups)], (pairs,), pace, cost)

    def each(self, table: Any, visit: Callable[[Job], object]) -> None:
        """In the kernel, call `visit` with each of this team's jobs. `table` refers to ours."""
        team, wave, size = self.team, self._abreast * self._each, self.team.cluster_size
        first = lax.div(team.block_index(0), self._abreast) * wave
        first += lax.rem(team.block_index(0), self._abreast)

        def body(index: Array, done: Array) -> Array:
            group, pair, column = _place(first + index * self._abreast, *self._across)
            rows = [pair * size + rank for rank in (0, size - 1, team.rank)]
            top, bottom, row = (jnp.minimum(x, self.rows - 1) for x in rows)
            span = self._span(group, row, (top, bottom), table)
            steps, place = self.in_steps(span.blocks), (group,) * len(self.groups)
            visit(Job(place, row, column, rows[2] == row, span, steps, done, index))
            return done + steps

        left = lax.div(self._count - first + self._abreast - 1, self._abreast)
        lax.fori_loop(0, jnp.minimum(left, self._each), body, jnp.int32(0))

    def in_steps(self, blocks: Any) -> Any:
        """Convert a count of blocks along the contracted axis to one of steps."""
        if self.depth > BLOCK:
            return lax.div(blocks, self.depth // BLOCK)
        return blocks * (BLOCK // self.depth)

    def _span(self, group: Array, row: Array, pair: Sequence[Array], table: Any) -> Span:
        if self.groups:
            return Span(table[group], table[group + 1] - table[group], (), True, True)
        count = len(self.b)
        top, bottom, own = (jnp.minimum(table[at], count - 1) for at in (*pair, row))
        blocks = jnp.where(table[pair[0]] < count, self.a.shape[1] // BLOCK, 0)
        return Span(0, blocks, (own,), count == 1 or top == bottom, table[row] < count)


def _place(number: Array, rows: int, columns: int) -> tuple[Array, Array, Array]:
    """Return a job's group, row and column. Jobs go through `_NEIGHBOURS` rows at a time."""
    group, number = lax.div(number, rows * columns), lax.rem(number, rows * columns)
    top = lax.div(number, _NEIGHBOURS * columns) * _NEIGHBOURS
    number, height = number - top * columns, jnp.minimum(rows - top, _NEIGHBOURS)
    return group, top + lax.rem(number, height), lax.div(number, height)


def group_of(ends: Array, count: int) -> Array:
    """Return the group of each of `count` tiles, or `len(ends)` for a tile past the last group."""
    return (jnp.arange(count)[:, None] >= ends[None]).sum(1)
