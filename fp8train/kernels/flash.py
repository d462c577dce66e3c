"""Flash attention for compute capability 9.0, in Mosaic GPU.

A team takes 128 queries or 128 keys, visits only the tiles of the other kind that they meet, and
masks only those that an edge crosses. It is built like FlashAttention-3 (Shah et al., 2024).
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from fp8train.kernels.attention import key_at
from fp8train.kernels.frames import Launch
from fp8train.kernels.kernel import Pace
from fp8train.kernels.teams import (
    CONSUMER_THREADS,
    CONSUMERS,
    SLAB,
    SLAB_RUN,
    Pipeline,
    Team,
    team_for,
)
from fp8train.kernels.tiled_attention import NOTHING, TILE, Passes, extremes, stops

LARGEST_HEAD = 128  # Beyond it, a tile's two gradients do not fit in registers.
MATMULS = {"attention": 2, "attention_gradient": 5}
"""The kernels' names, and how many matmuls each makes for a tile of scores."""

_SQUARE = 64  # the side of a consumer's part of the queries' gradient


class _Passes(Passes):
    """The launches of both kernels."""

    @staticmethod
    def padded(dim: int) -> int:
        return dim + -dim % _SQUARE

    @property
    def span(self) -> int:
        """The queries in a backward step: enough to give each consumer a square of dq."""
        return CONSUMERS * _SQUARE**2 // self.dim

    def forward(self, q: Array, k: Array, v: Array, first: Array) -> tuple[Array, Array]:
        team, tiles = team_for(self.interpret), q.shape[1] // TILE
        grid, tile = (len(q), tiles, self.heads), [((TILE, self.dim), q.dtype)]
        # The pace is that of one long document. The first tile of keys is outside the loop.
        steps = self.in_keys(tiles + 1) / 2 - 1
        pace = Pace(CONSUMER_THREADS * math.prod(grid), taken=2 / (tiles + 1), trips=(steps,))
        return team.run(
            Launch("attention", grid, pace),
            _roles(functools.partial(_QueryTile, self, team)),
            (q, k, v, first, *extremes(first, TILE)),
            [(q.shape, q.dtype), ((len(q), self.heads, q.shape[1]), "float32")],
            pipelines={"queries": (1, tile), "keys": (2, tile), "values": (2, tile)},
            turns=team.barrier(num_arrivals=1, num_barriers=CONSUMERS),
        )

    def backward(
        self, q: Array, k: Array, v: Array, first: Array, g: Array, log_sums: Array, deltas: Array
    ) -> tuple[Array, Array, Array]:
        team, span = team_for(self.interpret), self.span
        grid, tiles = (len(q), k.shape[1] // TILE, self.heads // self.group), q.shape[1] // TILE
        steps = (tiles + 1) / 2 * TILE / span * self.group
        pace = Pace(CONSUMER_THREADS * math.prod(grid), taken=2 / (tiles + 1), trips=(steps,))
        earliest, latest = extremes(first, span)
        slabs = (len(q), self.heads, self.dim // SLAB, q.shape[1] * SLAB // SLAB_RUN, SLAB_RUN)
        exchanged = team.barrier(num_arrivals=CONSUMERS, num_barriers=2)
        dk, dv, dq = team.run(
            Launch("attention_gradient", grid, pace, zeroed=True),
            _roles(functools.partial(_KeyTile, self, team)),
            (q, g, log_sums, deltas, k, v, first, latest, stops(earliest, grid[1], TILE)),
            [(k.shape, k.dtype), (k.shape, k.dtype), (slabs, "float32")],
            pipelines={
                "keys": (1, [((TILE, self.dim), k.dtype)] * 2),
                "queries": (2, [((span, self.dim), q.dtype)] * 2 + [((span,), "float32")] * 2),
            },
            shared=(team.shared((2, TILE, span), q.dtype, span), exchanged),
            staged=team.slabs(_SQUARE, _SQUARE),
        )
        dq = jnp.moveaxis(dq.reshape(*slabs[:3], -1, SLAB), 3, 1).reshape(q.shape)
        return (dq * self.scale).astype(q.dtype), dk, dv


attention = _Passes.attention


def _roles(tile: Callable[..., Any]) -> tuple[Callable[..., None], ...]:
    """Return a kernel's producer and consumer. Each works out its own `tile`, in its registers."""
    return (
        lambda *refs, **scratch: tile(refs).produce(**scratch),
        lambda *refs, **scratch: tile(refs).consume(**scratch),
    )


class _QueryTile:
    """The forward kernel's code for one tile of queries, and the keys that they see.

    The consumers take turns on the tensor cores, so that one's softmax runs beside the other's
    matmuls. Each also computes a tile's softmax while the last one's weights multiply its values.
    """

    def __init__(self, sizes: _Passes, team: Team, refs: tuple[Any, ...]) -> None:
        self.sizes, self.team = sizes, team
        self.q, self.k, self.v, self.first, earliest, latest, self.out, self.log_sums = refs
        self.row, self.head = team.block_index(0), team.block_index(2)
        self.tile = earliest.shape[1] - 1 - team.block_index(1)  # The longest loops start first.
        self.start, self.latest = lax.div(earliest[self.row, self.tile], TILE), latest
        self.steps = sizes.in_keys(self.tile + 1) - self.start

    def produce(self, queries: Pipeline, keys: Pipeline, values: Pipeline) -> None:
        queries.put(0, self._queries())

        @pl.loop(0, self.steps)
        def _(step: Array) -> None:
            keys.put(step, self._keys(self.k, step))
            values.put(step, self._keys(self.v, step))

    def consume(self, queries: Pipeline, keys: Pipeline, values: Pipeline, turns: Any) -> None:
        team, consumer, band = self.team, self.team.consumer, TILE // self.team.consumers
        rows = pl.ds(self.tile * TILE + consumer * band, band)
        own = queries.take(0, self._queries())[0].at[pl.ds(consumer * band, band)]
        edge: Any = (rows.start, self.latest[self.row, self.tile])
        first = team.load_vector(self.first.at[self.row, rows], 0)
        scores, mixed = team.full((band, TILE), 0), team.full((band, self.sizes.dim), 0)

        def start_scores(step: Any, into: Any) -> None:
            (tile,) = keys.take(step, self._keys(self.k, step))
            team.wait(turns, consumer)
            team.mma(into, own, team.transposed(tile))

        def mix(step: Array, weights: Array, into: Any) -> None:
            team.mma(into, weights, values.take(step, self._keys(self.v, step))[0])

        def begin(into: Any) -> None:
            start_scores(0, into)
            team.arrive(turns, 1 - consumer)

        def visit(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            mixed, weights, highest, total = carry

            def body(new: Any, sums: Any, *results: Any) -> None:
                start_scores(step, new)
                mix(step - 1, weights, sums)
                team.arrive(turns, 1 - consumer)
                found = team.read(new, pending=1)
                keys.release(step)
                made = self._softmax(self._visible(found, step, first, *edge), highest, total)
                for ref, x in zip(results, team.pinned(made), strict=True):
                    ref[...] = x

            _, mixed, wide, *by_row, decay = team.accumulate(
                body, [scores, mixed], scores, *[total] * 3
            )
            values.release(step - 1)
            return mixed * team.broadcast(decay, 0, mixed.shape), wide.astype(own.dtype), *by_row

        pl.when(consumer == 1)(lambda: team.arrive(turns, 0))
        (found,) = team.accumulate(begin, [scores])
        keys.release(0)
        nothing = (team.full((band,), NOTHING), team.full((band,), 0))
        wide, *by_row, _ = self._softmax(self._visible(found, 0, first, *edge), *nothing)
        carry = lax.fori_loop(1, self.steps, visit, (mixed, wide.astype(own.dtype), *by_row))
        (mixed, weights, highest, total), last = carry, self.steps - 1
        (mixed,) = team.accumulate(functools.partial(mix, last, weights), [mixed])
        values.release(last)
        pl.when(consumer == 0)(lambda: team.wait(turns, 0))
        mixed *= team.broadcast(1 / total, 0, mixed.shape)
        team.copy_out([mixed], self.out.at[self.row, rows, self.sizes.head(self.head)], own)
        self.log_sums[self.row, self.head, rows] = highest + jnp.log2(total)
        queries.release(0)

    def _queries(self) -> list[Any]:
        return [self.q.at[self.row, pl.ds(self.tile * TILE, TILE), self.sizes.head(self.head)]]

    def _keys(self, ref: Any, step: Any) -> list[Any]:
        head = self.sizes.head(lax.div(self.head, self.sizes.group))
        return [ref.at[self.row, pl.ds((self.start + step) * TILE, TILE), head]]

    def _visible(self, scores: Array, step: Any, first: Array, top: Array, latest: Array) -> Array:
        """Mask a step's scores, if the diagonal or a document's start crosses them."""
        left, team, stride = (self.start + step) * TILE, self.team, self.sizes.stride

        def from_first(scores: Array) -> Array:
            firsts = team.broadcast(first - team.opaque(left), 0, scores.shape)
            return _masked(team, scores, lambda key, own: firsts - own <= key)

        def causal(scores: Array) -> Array:
            rows = self.sizes.in_keys(team.iota(scores.shape, 0))
            query = rows + team.opaque(key_at(top, stride) - left)
            return _masked(team, scores, lambda key, own: key <= query - own)

        crossed = step == self.steps - 1 if stride == 1 else step >= self.steps - stride
        return _if(crossed, causal, _if(left < latest, from_first, scores))

    def _softmax(self, scores: Array, highest: Array, total: Array) -> tuple[Array, ...]:
        """Advance the online softmax. Returns the weights, maximum, sum and the old sums' decay."""
        new = jnp.maximum(highest, scores.max(axis=1) * self.sizes.to_exponent)
        shift = self.team.broadcast(new, 0, scores.shape)
        weights, decay = jnp.exp2(scores * self.sizes.to_exponent - shift), jnp.exp2(highest - new)
        return weights, new, total * decay + weights.sum(axis=1), decay


class _KeyTile:
    """The backward kernel's code for one tile of keys, and the queries that see them.

    Its scores have a row for each key. The gradients of the keys and values stay in registers.
    That of the queries is added to global memory in float32, in whatever order the teams come.
    """

    def __init__(self, sizes: _Passes, team: Team, refs: tuple[Any, ...]) -> None:
        self.sizes, self.team, self.span = sizes, team, sizes.span
        *self.by_query, self.k, self.v, self.first, self.latest, ends = refs[:-3]
        self.dk, self.dv, self.dq = refs[-3:]
        self.row, self.tile, self.head = map(team.block_index, range(3))
        self.start = self.tile * (TILE // self.span)
        if sizes.stride > 1:
            self.start = lax.div(self.start, sizes.stride)
        self.count = ends[self.row, self.tile] - self.start

    def produce(self, keys: Pipeline, queries: Pipeline) -> None:
        keys.put(0, self._keys())

        def visit(step: Array, at: tuple[Array, Array]) -> tuple[Array, Array]:
            queries.put(step, self._queries(*at))
            return self._next(*at)

        lax.fori_loop(0, self.count * self.sizes.group, visit, self._first())

    def consume(self, keys: Pipeline, queries: Pipeline, shared: Any, staged: Any) -> None:
        team, sizes, band = self.team, self.sizes, TILE // self.team.consumers
        every_key, every_value = keys.take(0, self._keys())
        scores = team.full((band, self.span), 0)

        def visit(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            # Worked out before the loop, the addresses that follow from this would be spilled.
            own: Any = pl.ds(team.consumer * band, band)
            k, v, top = every_key.at[own], every_value.at[own], self.tile * TILE + own.start
            # The consumers halve a step's gradient of the queries along its longer side.
            whole: Any = (pl.ds(0, self.span), pl.ds(0, sizes.dim))
            some, columns = (own, whole[1]) if self.span > sizes.dim else (whole[0], own)
            (dk, dv, *at), result = carry, team.full((some.size, columns.size), 0)
            q, g, log_sums, deltas = queries.take(step, self._queries(*at))

            def by_query(vector: Any) -> Array:
                return team.broadcast(team.load_vector(vector, 1), 1, scores.shape)

            def first_half(found: Any, dweights: Any, weights: Any) -> None:
                team.mma(found, k, team.transposed(q))
                team.mma(dweights, v, team.transposed(g))
                visible = self._visible(team.read(found, pending=1), at[0], top)
                exponents = visible * sizes.to_exponent - by_query(log_sums)
                weights[...] = team.pinned(jnp.exp2(exponents))

            _, dweights, weights = team.accumulate(first_half, [scores, scores], scores)
            dscores = (weights * (dweights - by_query(deltas))).astype(q.dtype)
            weights = weights.astype(q.dtype)

            def second_half(dk: Any, dv: Any, dq: Any) -> None:
                team.mma(dv, weights, g)
                every = team.exchange(dscores, shared[0], shared[1], step, some)
                team.mma(dq, team.transposed(every), every_key.at[:, columns])
                team.mma(dk, dscores, q)
                corner = (at[0] * self.span + some.start, columns.start)
                sums = self.dq.at[self.row, at[1]]
                team.add_slabs(team.read(dq, pending=1), sums, corner, team.own(staged))

            dk, dv, _ = team.accumulate(second_half, [dk, dv, result])
            queries.release(step)
            return dk, dv, *self._next(*at)

        zeros = [team.full((band, sizes.dim), 0)] * 2
        dk, dv, *_ = lax.fori_loop(0, self.count * sizes.group, visit, (*zeros, *self._first()))
        own = pl.ds(team.consumer * band, band)
        place = (self.row, pl.ds(self.tile * TILE + own.start, band), sizes.head(self.head))
        for x, out in ((dk * sizes.scale, self.dk), (dv, self.dv)):
            team.copy_out([x], out.at[place], every_value.at[own])
        keys.release(0)

    def _first(self) -> tuple[Array, Array]:
        """Return the first step's span of queries, and its head."""
        return self.start, self.head * self.sizes.group

    def _next(self, span: Array, head: Array) -> tuple[Array, Array]:
        """Step to the next span. After the last, start the group's next head at the diagonal."""
        ends = span + 1 == self.start + self.count
        return jnp.where(ends, self.start, span + 1), jnp.where(ends, head + 1, head)

    def _keys(self) -> list[Any]:
        at = (self.row, pl.ds(self.tile * TILE, TILE), self.sizes.head(self.head))
        return [self.k.at[at], self.v.at[at]]

    def _queries(self, span: Array, head: Array) -> list[Any]:
        some = pl.ds(span * self.span, self.span)
        matrices = [ref.at[self.row, some, self.sizes.head(head)] for ref in self.by_query[:2]]
        return matrices + [ref.at[self.row, head, some] for ref in self.by_query[2:]]

    def _visible(self, scores: Array, span: Array, top: Array) -> Array:
        """Mask a step's scores, if the diagonal or a document's start crosses them."""
        team, left, in_keys = self.team, span * self.span, self.sizes.in_keys
        at = key_at(left, self.sizes.stride)

        def from_first(scores: Array) -> Array:
            first = team.load_vector(self.first.at[self.row, pl.ds(left, self.span)], 1)
            key = team.iota(scores.shape, 0) + team.opaque(top)
            return jnp.where(team.broadcast(first, 1, scores.shape) <= key, scores, -jnp.inf)

        def causal(scores: Array) -> Array:
            key = team.iota(scores.shape, 0) + team.opaque(top - at)
            return _masked(team, scores, lambda query, own: key - in_keys(own) <= in_keys(query))

        scores = _if(top < self.latest[self.row, span], from_first, scores)
        return _if(at < top + len(scores), causal, scores)


def _if(needed: Array, mask: Callable[[Array], Array], scores: Array) -> Array:
    return lax.cond(needed, mask, lambda same: same, scores)


def _masked(team: Team, scores: Array, visible: Callable[[Array, Array], Array]) -> Array:
    """Mask the scores. `visible` takes two terms whose sum is each column's index.

    Only the second depends on the thread. The first is a constant, and so needs no register.
    """
    columns = team.iota(scores.shape, 1)
    return jnp.where(visible(columns & ~6, columns & 6), scores, -jnp.inf)
