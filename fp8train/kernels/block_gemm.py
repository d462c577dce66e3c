"""Hopper's GEMMs with a scale for each 128 contracted values. Rows may be grouped by expert.

Both operands have the contracted axis last. The tensor cores sum one block of it at a time, and
that sum is scaled and added in float32, so their own lossy accumulation never runs further.

The structure is that of DeepSeek's DeepGEMM. A team makes tile after tile of 128 x 256 results,
and each is stored while the next is computed. The scales arrive in shared memory with their tiles.
Operands in 16 bits have None for their scales. `gemm_jobs` says how rows are grouped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fp8train.kernels.gemm_jobs import Job, Jobs, group_of
from fp8train.kernels.kernel import Kernel, TrialInputs
from fp8train.kernels.teams import CONSUMER_THREADS, CONSUMERS, Pipeline, team_for
from fp8train.numerics.blocks import BLOCK

_STEP_BYTES = 128  # of each row of a tile, in one step: the span of a swizzle
_STAGES = 3
_STAGED_BYTES = 2**15  # for each consumer's results
_WINDOW = 32  # of the weight's scales: a copy takes no fewer
_FEWEST_TRIED = 7  # tiles of rows in a trial: more than the pipeline has stages


def project(
    a: Array, a_scales: Array | None, b: Array, b_scales: Array | None, ends: Array, **how: Any
) -> Array:
    """Multiply each tile of `a`, M x K, by its group's weight in `b`, G x N x K.

    The scales are K/128 x M, and G x N/128 x K/128.
    """
    if b_scales is not None:
        b_scales = jnp.pad(b_scales.mT, [(0, 0), (0, 0), (0, -b_scales.shape[1] % _WINDOW)])
    return _Gemm(a, b, ends, (a_scales, b_scales), **how).run()


def weight_gradient(
    a: Array, a_scales: Array | None, b: Array, b_scales: Array | None, ends: Array, **how: Any
) -> Array:
    """Multiply `a`, K x M, by `b`, N x M, over each group's part of M. The result is G x K x N.

    The scales are M/128 x K, and M/128 x N.
    """
    return _Gemm(a, b, ends, (a_scales, b_scales), **how).run()


class _Gemm:
    """One call of either GEMM: the code of both roles."""

    def __init__(
        self, a: Array, b: Array, ends: Array, scales: Sequence[Any], *, dtype: Any, interpret: Any
    ) -> None:
        self.team, self.depth = team_for(interpret, paired=True), _STEP_BYTES // a.itemsize
        self.jobs = Jobs(self.team, a, b, ends, self.depth)
        self.groups, self.width, self.dtype = self.jobs.groups, self.jobs.width, dtype
        self.arrays = (a, b, self.jobs.table, *(x for x in scales if x is not None))
        self.scaled, self.band = scales[0] is not None, BLOCK // self.team.consumers
        # How many columns of results a consumer copies out at one time.
        self.sent = min(_STAGED_BYTES // (64 * jnp.dtype(dtype).itemsize), self.width)

    def run(self) -> Array:
        (a, b, _, *scales), dtype, team = self.arrays, self.dtype, self.team
        tiles: list[Any] = [
            ((self.width, self.depth), b.dtype),
            ((BLOCK, self.depth), a.dtype),
        ]
        tiles += [((BLOCK,), "f4"), ((self.width if self.groups else _WINDOW,), "f4")] * self.scaled
        staged = team.shared((CONSUMERS, self.band, self.sent), dtype, self.sent)
        launch = self.jobs.launch(CONSUMER_THREADS, scales, dtype)
        roles, results = (self._produce, self._consume), [(self.jobs.shape, dtype)]
        scratch = {"pipelines": {"pipeline": (_STAGES, tiles)}, "staged": staged}
        return team.run(launch, roles, self.arrays, results, **scratch)[0]

    def _parts(self, refs: Sequence[Any], job: Job, step: Array) -> list[Any]:
        """Return what a step reads of `b`, of `a` and of their scales."""
        (a, b, _, *scales), of_b = refs, job.span.of_b
        step += self.jobs.in_steps(job.span.first)
        rows, columns = pl.ds(job.row * BLOCK, BLOCK), pl.ds(job.column * self.width, self.width)
        along = pl.ds(step * self.depth, self.depth)
        parts = [b.at[*of_b, columns, along], a.at[rows, along]]
        if not self.groups:
            columns = pl.ds(lax.div(columns.start, BLOCK * _WINDOW) * _WINDOW, _WINDOW)
        return parts + [
            x.at[at] for x, at in zip(scales, [(step, rows), (*of_b, step, columns)], strict=False)
        ]

    def _produce(self, *refs: Any, pipeline: Pipeline) -> None:
        def visit(job: Job) -> None:
            @pl.loop(0, job.steps)
            def _(step: Array) -> None:
                pipeline.put(job.done + step, self._parts(refs[:-1], job, step), job.span.shared)

        self.jobs.each(refs[2], visit)

    def _consume(self, *refs: Any, pipeline: Pipeline, staged: Any) -> None:
        team = self.team
        own = pl.ds(team.consumer * self.band, self.band)
        staged = team.own(staged)

        def visit(job: Job) -> None:
            def take(step: Array) -> tuple[Any, ...]:
                b, a, *scales = pipeline.take(job.done + step, self._parts(refs[:-1], job, step))
                return a.at[own], b, *(x.at[own] for x in scales[:1]), *scales[1:]

            def release(step: Array) -> None:
                pipeline.release(job.done + step, loaded=self.scaled)

            summing = self._sum_scaled if self.scaled else self._sum
            totals = summing(job, take, release)

            @pl.when(job.exists)
            def _() -> None:
                rows = pl.ds(job.row * BLOCK + own.start, self.band)
                parts = totals if self.groups else [jnp.where(job.span.live, x, 0) for x in totals]
                count = self.sent // BLOCK
                for at in range(0, len(parts), count):
                    columns = pl.ds(job.column * self.width + at * BLOCK, self.sent)
                    into = refs[-1].at[*job.place, rows, columns]
                    team.copy_out(parts[at : at + count], into, staged)

        self.jobs.each(refs[2], visit)

    def _sum_scaled(self, job: Job, take: Any, release: Any) -> list[Array]:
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
        return lax.fori_loop(0, job.steps, visit, zeros)

    def _sum(self, job: Job, take: Any, release: Any) -> list[Array]:
        """Sum products that have no scales in the tensor cores, with one always in flight."""
        team = self.team

        def body(total: Any) -> None:
            @pl.loop(0, job.steps)
            def _(step: Array) -> None:
                a, b = take(step)
                team.mma(total, a, team.transposed(b))
                team.wait_for_mma(pending=1)
                pl.when(step > 0)(lambda: release(step - 1))

        (total,) = team.accumulate(body, [team.full((self.band, self.width), 0)])
        pl.when(job.steps > 0)(lambda: release(job.steps - 1))
        return [total[:, left : left + BLOCK] for left in range(0, self.width, BLOCK)]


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


def project_plain(
    a: Array, a_scales: Any, b: Array, b_scales: Any, ends: Array, dtype: Any, wide: Any = None
) -> Array:
    """Compute `project` in plain JAX."""
    group = group_of(ends, len(a) // BLOCK)
    a = _dequantized(a, jax.tree.map(jnp.transpose, a_scales))

    def times(rows: Array, index: Any) -> Array:
        weight = _dequantized(*jax.tree.map(lambda x: x[index], (b, b_scales)))
        return _product(rows, weight, wide).astype(dtype)

    tiled = a.reshape(len(group), BLOCK, -1)
    y = times(a, 0) if len(b) == 1 else lax.map(lambda own: times(*own), (tiled, group))
    return jnp.where(jnp.repeat(group < len(b), BLOCK)[:, None], y.reshape(len(a), -1), 0)


def weight_gradient_plain(
    a: Array, a_scales: Any, b: Array, b_scales: Any, ends: Array, dtype: Any, wide: Any = None
) -> Array:
    """Compute `weight_gradient` in plain JAX."""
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


def trial_inputs(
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
    return Kernel(name, fast, plain, trial_inputs, fallback=fallback)


PROJECT = _kernel("block-scaled GEMM", project, project_plain)
WEIGHT_GRADIENT = _kernel("block-scaled GEMM for weights", weight_gradient, weight_gradient_plain)
KERNELS = (PROJECT, WEIGHT_GRADIENT)
