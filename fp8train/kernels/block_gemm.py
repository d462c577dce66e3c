"""GEMMs with a scale for each 128 contracted values, whose rows may be grouped by expert.

Both operands have the contracted axis last. The tensor cores sum one block of it at a time, and
that sum is scaled and added in float32, so their own lossy accumulation never runs further.

The structure is that of DeepSeek's DeepGEMM. A team makes tile after tile of 128 x 256 results,
and each is stored while the next is computed. A cluster's two teams work on neighbouring rows, and
multicast the right operand. The scales arrive in shared memory with their tiles.

Rows come in tiles of 128, and `ends` counts the tiles up to each group's last. A dense GEMM is one
group. Tiles past the last group give zeros, at no cost in FLOPs. Operands in 16 bits have None for
their scales.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fp8train.kernels.frames import Launch
from fp8train.kernels.kernel import Kernel, Pace, TrialInputs
from fp8train.kernels.teams import CONSUMER_THREADS, CONSUMERS, Pipeline, team_for
from fp8train.numerics.blocks import BLOCK

_STEP_BYTES = 128  # of each row of a tile, in one step: the span of a swizzle
_STAGES = 3
_STAGED_BYTES = 2**15  # for each consumer's results
_NEIGHBOURS = 8  # pairs of tiles that run side by side, so that both operands stay in the L2 cache
_WINDOW = 32  # of the weight's scales: a copy takes no fewer
_FEWEST_TRIED = 7  # tiles of rows in a trial: more than the pipeline has stages

# A collective holds some cores for a time. If each core had one team for the whole GEMM, those
# teams would start late, and take twice the time. So a long GEMM comes in several waves of teams.
_MOST_WAVES, _FEWEST_STEPS = 8, 96

NAMES = ("block_gemm", "block_gemm_by_group")
"""The names of the two kernels in a compiled program."""


class _Span(NamedTuple):
    """The blocks of the operands that a team multiplies for one tile of results."""

    first: Any  # block along the contracted axis
    blocks: Array  # how many
    of_b: tuple[Array, ...]  # this team's leading index in `b`
    shared: Any  # whether the other team of the cluster has the same
    live: Any  # whether this team's rows belong to a group


def project(
    a: Array, a_scales: Array | None, b: Array, b_scales: Array | None, ends: Array, **how: Any
) -> Array:
    """Multiply each tile of `a`, M x K, by its group's weight in `b`, G x N x K.

    The scales are K/128 x M, and G x N/128 x K/128.
    """

    def span(_: Any, row: Array, pair: Sequence[Array], groups: Any) -> _Span:
        top, bottom, own = (jnp.minimum(groups[at], len(b) - 1) for at in (*pair, row))
        blocks = jnp.where(groups[pair[0]] < len(b), a.shape[1] // BLOCK, 0)
        return _Span(0, blocks, (own,), len(b) == 1 or top == bottom, groups[row] < len(b))

    if b_scales is not None:
        b_scales = jnp.pad(b_scales.mT, [(0, 0), (0, 0), (0, -b_scales.shape[1] % _WINDOW)])
    arrays = (a, b, group_of(ends, len(a) // BLOCK))
    return _Gemm(NAMES[0], span, arrays, (a_scales, b_scales), (), **how).run()


def weight_gradient(
    a: Array, a_scales: Array | None, b: Array, b_scales: Array | None, ends: Array, **how: Any
) -> Array:
    """Multiply `a`, K x M, by `b`, N x M, over each group's part of M. The result is G x K x N.

    The scales are M/128 x K, and M/128 x N.
    """

    def span(group: Array, _: Any, __: Any, edges: Any) -> _Span:
        return _Span(edges[group], edges[group + 1] - edges[group], (), True, True)

    arrays = (a, b, jnp.pad(ends, (1, 0)))
    return _Gemm(NAMES[1], span, arrays, (a_scales, b_scales), ends.shape, **how).run()


class _Job(NamedTuple):
    """The place of one tile of results, and its operands."""

    place: tuple[Array, ...]  # its group, if the result has that axis
    row: Array
    column: Array
    exists: Array  # False for the second team of a cluster, after an odd last tile
    span: _Span


class _Gemm:
    """One call of either GEMM: how its work is shared out, and the code of both roles."""

    def __init__(
        self,
        name: str,
        span: Callable[..., _Span],
        arrays: tuple[Array, Array, Array],
        scales: tuple[Array | None, Array | None],
        groups: tuple[int, ...],
        *,
        dtype: Any,
        interpret: Any,
    ) -> None:
        (a, b, _), team = arrays, team_for(interpret, paired=True)
        self.name, self.span, self.team, self.groups = name, span, team, groups
        self.arrays = (*arrays, *(x for x in scales if x is not None))
        self.result, self.scaled = ((*groups, len(a), b.shape[-2]), dtype), scales[0] is not None
        self.width, self.depth = (2 - b.shape[-2] // BLOCK % 2) * BLOCK, _STEP_BYTES // a.itemsize
        # How many columns of results a consumer copies out at one time.
        self.sent = min(_STAGED_BYTES // (64 * jnp.dtype(dtype).itemsize), self.width)
        self.band, self.rows = BLOCK // team.consumers, len(a) // BLOCK
        self.across = (pl.cdiv(self.rows, team.cluster_size), b.shape[-2] // self.width)
        self.jobs = math.prod(groups + self.across)
        self.steps = a.shape[1] / self.depth / math.prod(groups)  # of a job, on average
        self.abreast = min(team.cores // team.cluster_size, self.jobs)  # clusters in a wave
        rounds = pl.cdiv(self.jobs, self.abreast)
        waves = max(min(int(rounds * self.steps) // _FEWEST_STEPS, rounds // 2, _MOST_WAVES), 1)
        self.each = pl.cdiv(rounds, waves)  # jobs of one team

    def run(self) -> Array:
        (a, b, _, *scales), (shape, dtype), team = self.arrays, self.result, self.team
        moved = sum(x.size * x.itemsize for x in (a, b, *scales))
        moved += math.prod(shape) * jnp.dtype(dtype).itemsize
        pairs = pl.cdiv(self.jobs, self.abreast * self.each) * self.abreast
        threads = CONSUMER_THREADS * pairs * team.cluster_size
        pace = Pace(threads, trips=(self.jobs / pairs, self.steps))
        cost = pl.CostEstimate(
            flops=2 * a.size * shape[-1], transcendentals=0, bytes_accessed=moved
        )
        tiles: list[Any] = [
            ((self.width, self.depth), b.dtype),
            ((BLOCK, self.depth), a.dtype),
        ]
        tiles += [((BLOCK,), "f4"), ((self.width if self.groups else _WINDOW,), "f4")] * self.scaled
        staged = team.shared((CONSUMERS, self.band, self.sent), dtype, self.sent)
        launch, roles = Launch(self.name, (pairs,), pace, cost), (self._produce, self._consume)
        scratch = {"pipelines": {"pipeline": (_STAGES, tiles)}, "staged": staged}
        return team.run(launch, roles, self.arrays, [self.result], **scratch)[0]

    def _each_job(self, table: Any, visit: Callable[[_Job, Array, Array], None]) -> None:
        """Call `visit` with each of this team's jobs, its steps, and the steps before it."""
        team, wave, size = self.team, self.abreast * self.each, self.team.cluster_size
        first = lax.div(team.block_index(0), self.abreast) * wave
        first += lax.rem(team.block_index(0), self.abreast)

        def body(index: Array, done: Array) -> Array:
            group, pair, column = _place(first + index * self.abreast, *self.across)
            rows = [pair * size + rank for rank in (0, size - 1, team.rank)]
            top, bottom, row = (jnp.minimum(x, self.rows - 1) for x in rows)
            span = self.span(group, row, (top, bottom), table)
            steps = span.blocks * (BLOCK // self.depth)
            visit(_Job((group,) * len(self.groups), row, column, rows[2] == row, span), steps, done)
            return done + steps

        left = lax.div(self.jobs - first + self.abreast - 1, self.abreast)
        lax.fori_loop(0, jnp.minimum(left, self.each), body, jnp.int32(0))

    def _parts(self, refs: Sequence[Any], job: _Job, step: Array) -> list[Any]:
        """Return what a step reads of `b`, of `a` and of their scales."""
        (a, b, _, *scales), of_b = refs, job.span.of_b
        step += job.span.first * (BLOCK // self.depth)
        rows, columns = pl.ds(job.row * BLOCK, BLOCK), pl.ds(job.column * self.width, self.width)
        along = pl.ds(step * self.depth, self.depth)
        parts = [b.at[*of_b, columns, along], a.at[rows, along]]
        if not self.groups:
            columns = pl.ds(lax.div(columns.start, BLOCK * _WINDOW) * _WINDOW, _WINDOW)
        return parts + [
            x.at[at] for x, at in zip(scales, [(step, rows), (*of_b, step, columns)], strict=False)
        ]

    def _produce(self, *refs: Any, pipeline: Pipeline) -> None:
        def visit(job: _Job, steps: Array, done: Array) -> None:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                pipeline.put(done + step, self._parts(refs[:-1], job, step), job.span.shared)

        self._each_job(refs[2], visit)

    def _consume(self, *refs: Any, pipeline: Pipeline, staged: Any) -> None:
        team = self.team
        own = pl.ds(team.consumer * self.band, self.band)
        staged = team.own(staged)

        def visit(job: _Job, steps: Array, done: Array) -> None:
            def take(step: Array) -> tuple[Any, ...]:
                b, a, *scales = pipeline.take(done + step, self._parts(refs[:-1], job, step))
                return a.at[own], b, *(x.at[own] for x in scales[:1]), *scales[1:]

            def release(step: Array) -> None:
                pipeline.release(done + step, loaded=self.scaled)

            summing = self._sum_scaled if self.scaled else self._sum
            totals = summing(job, steps, take, release)

            @pl.when(job.exists)
            def _() -> None:
                rows = pl.ds(job.row * BLOCK + own.start, self.band)
                parts = totals if self.groups else [jnp.where(job.span.live, x, 0) for x in totals]
                count = self.sent // BLOCK
                for at in range(0, len(parts), count):
                    columns = pl.ds(job.column * self.width + at * BLOCK, self.sent)
                    into = refs[-1].at[*job.place, rows, columns]
                    team.copy_out(parts[at : at + count], into, staged)

        self._each_job(refs[2], visit)

    def _sum_scaled(self, job: _Job, steps: Array, take: Any, release: Any) -> list[Array]:
        """Sum each block's product under its scales. One consumer scales while one multiplies."""
        team, shape = self.team, (self.band, BLOCK)

        def visit(step: Array, totals: list[Array]) -> list[Array]:
            a, b, a_scales, b_scales = take(step)
            by_row = team.load_vector(a_scales, 0)
            found, last = [], len(totals) - 1
            for part, total in enumerate(totals):
                columns, scale = pl.ds(part * BLOCK, BLOCK), by_row
                if not self.groups:
                    scale *= b_scales[lax.rem(job.column * len(totals) + part, _WINDOW)]
                product = team.product(a, team.transposed(b.at[columns]))
                if self.groups:
                    product *= team.broadcast(team.load_vector(b_scales.at[columns], 1), 1, shape)
                if part == last:
                    release(step)
                total += product * team.broadcast(scale, 0, shape)
                found.append(total if part == last else team.pinned(total))
            return found

        zeros = [team.full(shape, 0)] * (self.width // BLOCK)
        return lax.fori_loop(0, steps, visit, zeros)

    def _sum(self, _: _Job, steps: Array, take: Any, release: Any) -> list[Array]:
        """Sum products that have no scales in the tensor cores, with one always in flight."""
        team = self.team

        def body(total: Any) -> None:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                a, b = take(step)
                team.mma(total, a, team.transposed(b))
                team.wait_for_mma(pending=1)
                pl.when(step > 0)(lambda: release(step - 1))

        (total,) = team.accumulate(body, [team.full((self.band, self.width), 0)])
        pl.when(steps > 0)(lambda: release(steps - 1))
        return [total[:, left : left + BLOCK] for left in range(0, self.width, BLOCK)]


def _place(number: Array, rows: int, columns: int) -> tuple[Array, Array, Array]:
    """Return a job's group, row and column. Jobs go through `_NEIGHBOURS` rows at a time."""
    group, number = lax.div(number, rows * columns), lax.rem(number, rows * columns)
    top = lax.div(number, _NEIGHBOURS * columns) * _NEIGHBOURS
    number, height = number - top * columns, jnp.minimum(rows - top, _NEIGHBOURS)
    return group, top + lax.rem(number, height), lax.div(number, height)


def group_of(ends: Array, count: int) -> Array:
    """Return the group of each of `count` tiles, or `len(ends)` for a tile past the last group."""
    return (jnp.arange(count)[:, None] >= ends[None]).sum(1)


def _dequantized(values: Array, scales: Array | None) -> Array:
    """Apply the scales, of which there is one for each block of each row, or of each 128 rows."""
    if scales is None:
        return values
    runs = values.astype(jnp.float32).reshape(len(scales), -1, scales.shape[1], BLOCK)
    return (runs * scales[:, None, :, None]).reshape(values.shape)


def _product(a: Array, b: Array, wide: Any) -> Array:
    """Multiply in the type `wide`, as a run does without our GEMMs; or if None, as they are."""
    a, b = (x.astype(wide or x.dtype) for x in (a, b))
    return jnp.einsum("mk,nk->mn", a, b, preferred_element_type=jnp.float32)


def _project_plain(
    a: Array, a_scales: Any, b: Array, b_scales: Any, ends: Array, dtype: Any, wide: Any = None
) -> Array:
    group = group_of(ends, len(a) // BLOCK)
    a = _dequantized(a, jax.tree.map(jnp.transpose, a_scales))

    def times(rows: Array, index: Any) -> Array:
        weight = _dequantized(*jax.tree.map(lambda x: x[index], (b, b_scales)))
        return _product(rows, weight, wide).astype(dtype)

    tiled = a.reshape(len(group), BLOCK, -1)
    y = times(a, 0) if len(b) == 1 else lax.map(lambda own: times(*own), (tiled, group))
    return jnp.where(jnp.repeat(group < len(b), BLOCK)[:, None], y.reshape(len(a), -1), 0)


def _weight_gradient_plain(
    a: Array, a_scales: Any, b: Array, b_scales: Any, ends: Array, dtype: Any, wide: Any = None
) -> Array:
    group = group_of(ends, a.shape[1] // BLOCK)
    used = jnp.repeat(group < len(ends), BLOCK)[None]
    sides = [
        jnp.where(used, _dequantized(values, jax.tree.map(jnp.transpose, scales)), 0)
        for values, scales in ((a, a_scales), (b, b_scales))
    ]
    if len(ends) == 1:
        return _product(sides[0], sides[1], wide)[None].astype(dtype)

    def add(tile: Array, totals: Array) -> Array:
        left, right = (lax.dynamic_slice_in_dim(x, tile * BLOCK, BLOCK, axis=1) for x in sides)
        return totals.at[group[tile]].add(_product(left, right, wide), mode="drop")

    zeros = jnp.zeros((len(ends), len(a), len(b)), jnp.float32)
    return lax.fori_loop(0, len(group), add, zeros).astype(dtype)


def _trial_inputs(
    most: int, a: Any, a_scales: Any, b: Any, b_scales: Any, ends: Any, **options: Any
) -> TrialInputs:
    """Draw groups of random sizes. The second is empty, and a spare tile follows the last."""
    random, grouped = np.random.default_rng(0), b.ndim == 3
    tiles = min(a.shape[0 if grouped else 1], max(most, _FEWEST_TRIED * BLOCK)) // BLOCK
    edges = np.array([tiles], np.int32)
    if len(ends) > 1:
        inner = np.sort(random.integers(tiles, size=len(ends) - 2))
        edges = np.array([*inner[:1], *inner, *[max(tiles - 1, 1)] * 2][: len(ends)], np.int32)

    def cut(x: Any, axis: int | None, size: int = BLOCK) -> Any:
        shape = [tiles * size if at == axis else n for at, n in enumerate(x.shape)]
        return x.update(shape=tuple(shape))

    def scales(x: Any, *how: Any) -> np.ndarray | None:
        choices = np.array([0.25, 1, 2], np.float32)
        return None if x is None else random.choice(choices, cut(x, *how).shape)

    if grouped:
        return (cut(a, 0), scales(a_scales, 1), b, scales(b_scales, None), edges), options
    return (cut(a, 1), scales(a_scales, 0, 1), cut(b, 1), scales(b_scales, 0, 1), edges), options


def _kernel(name: str, fast: Callable[..., Array], plain: Callable[..., Array]) -> Kernel:
    fallback = functools.partial(plain, wide=jnp.bfloat16)
    return Kernel(name, fast, plain, _trial_inputs, fallback=fallback)


PROJECT = _kernel("block-scaled GEMM", project, _project_plain)
WEIGHT_GRADIENT = _kernel("block-scaled GEMM for weights", weight_gradient, _weight_gradient_plain)
KERNELS = (PROJECT, WEIGHT_GRADIENT)
