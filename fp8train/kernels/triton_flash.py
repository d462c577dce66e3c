"""Flash attention for the GPUs that lack Hopper's matmul instruction, in Pallas's Triton backend.

Triton picks the card's own instruction, and pipelines the loads. A thread block holds a tile of
queries or of keys, visits only the tiles of the other kind that they meet, and masks only those
that an edge crosses. The loops are those of FlashAttention-2 (Dao, 2023), but the queries' gradient
has a kernel of its own, so no two blocks add to one result.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from fp8train import compat
from fp8train.kernels.attention import key_at
from fp8train.kernels.frames import result_types
from fp8train.kernels.tiled_attention import NOTHING, Passes, extremes, stops

LARGEST_HEAD = 256
MATMULS = {"triton_attention": 2, "triton_attention_dq": 3, "triton_attention_dkv": 4}
"""The kernels' names, and how many matmuls each makes for a tile of scores."""

_FORWARD, _DQ, _DKV = MATMULS
BACKWARD_MATMULS = MATMULS[_DQ] + MATMULS[_DKV]
_SMALLEST_HEAD = 64


class _Tiling(NamedTuple):
    """How a kernel cuts up the scores, and what Triton gives each of its thread blocks."""

    queries: int
    keys: int
    warps: int
    stages: int  # of the loads' pipeline


TILINGS = {
    (8, 0): {
        64: ((128, 64, 8, 3), (128, 64, 8, 3), (32, 128, 8, 3)),
        128: ((128, 32, 8, 3), (128, 32, 8, 3), (16, 128, 8, 3)),
        256: ((32, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
    },
    (10, 0): {
        64: ((128, 128, 8, 3), (128, 128, 8, 3), (64, 128, 8, 3)),
        128: ((128, 128, 8, 2), (128, 64, 8, 3), (64, 128, 8, 3)),
        256: ((64, 64, 8, 2), (64, 64, 8, 2), (32, 32, 8, 2)),
    },
}
"""For each kind of card and size of head, the `_Tiling` of each of the three kernels.

They are chosen from the machine code, to spill no register. The first set also fits the 99 KiB of
shared memory that an L4 gives a block. Where a block holds 128 rows, and no fewer than a head's
size, Triton keeps the weights out of shared memory.
"""


@dataclass(frozen=True)
class _Passes(Passes):
    """The launches of the three kernels. A grid is heads x tiles x rows."""

    capability: tuple[int, int]  # whose tilings it takes

    @staticmethod
    def padded(dim: int) -> int:
        return max(pl.next_power_of_2(dim), _SMALLEST_HEAD)

    def forward(self, q: Array, k: Array, v: Array, first: Array) -> tuple[Array, Array]:
        results = [(q.shape, q.dtype), ((len(q), self.heads, q.shape[1]), "float32")]
        return self._by_queries(_FORWARD, _mix, (q, k, v, first), results)

    def backward(
        self, q: Array, k: Array, v: Array, first: Array, g: Array, log_sums: Array, deltas: Array
    ) -> tuple[Array, Array, Array]:
        arrays, tiling = (q, k, v, first, g, log_sums, deltas), self._tiling(_DKV)
        (dq,) = self._by_queries(_DQ, _query_gradient, arrays, [(q.shape, q.dtype)])
        grid = (self.heads // self.group, k.shape[1] // tiling.keys, len(k))
        earliest, latest = extremes(first, tiling.queries)
        bounds = _first_cut(latest, grid[1], tiling.keys), stops(earliest, grid[1], tiling.keys)
        dk, dv = self._launch(_DKV, _key_gradients, grid, arrays + bounds, [(k.shape, k.dtype)] * 2)
        return dq, dk, dv

    def weights(self, scores: Array, shift: Array) -> Array:
        """Scale the scores to exponents, subtract `shift`, and raise 2 to that power."""
        if self.interpret:
            return jnp.exp2(scores * self.to_exponent - shift)
        # Triton's own code takes six instructions, since it keeps subnormals and fuses nothing.
        (weights,) = compat.pallas_triton().elementwise_inline_asm(
            "fma.rn.f32 $0, $1, $2, $3; ex2.approx.ftz.f32 $0, $0;",
            args=jnp.broadcast_arrays(scores, jnp.float32(self.to_exponent), -shift),
            constraints="=f,f,f,f",
            pack=1,
            result_shape_dtypes=[jax.ShapeDtypeStruct(scores.shape, scores.dtype)],
        )
        return weights

    def _tiling(self, name: str) -> _Tiling:
        return _Tiling(*TILINGS[self.capability][self.dim][list(MATMULS).index(name)])

    def _by_queries(self, name: str, kernel: Any, arrays: Sequence[Array], results: Any) -> Any:
        """Launch a kernel with a thread block for each tile of queries."""
        rows, length, _ = arrays[0].shape
        grid = (self.heads, length // self._tiling(name).queries, rows)
        return self._launch(name, kernel, grid, arrays, results)

    def _launch(self, name: str, kernel: Any, grid: Any, arrays: Any, results: Any) -> Any:
        tiling, options = self._tiling(name), None
        if not self.interpret:
            triton = compat.pallas_triton()
            options = triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)
        return pl.pallas_call(
            functools.partial(kernel, self, tiling),
            result_types(arrays, results),
            grid=grid,
            name=name,
            interpret=self.interpret,
            compiler_params=options,
        )(*arrays)


attention, padded = _Passes.attention, _Passes.padded


class _QueryTile:
    """A thread block's tile of queries, and its loop over the keys that they see."""

    def __init__(self, sizes: _Passes, tiling: _Tiling, q: Any, k: Any, v: Any, first: Any) -> None:
        self.sizes, self.tiling, self.k, self.v = sizes, tiling, k, v
        self.head, self.row = pl.program_id(0), pl.program_id(2)
        tile = pl.num_programs(1) - 1 - pl.program_id(1)  # The longest loops start first.
        self.top = tile * tiling.queries
        own = pl.ds(self.top, tiling.queries)
        self.in_matrix = self.row, own, sizes.head(self.head)
        self.in_vector = self.row, self.head, own
        self.q, self.first = q[self.in_matrix], first[self.row, own]

    def fold(self, visit: Callable[[Array, Array, Array, Any], Any], carry: Any) -> Any:
        """Pass `carry` through `visit(scores, keys, values, carry)`, for each tile of keys."""
        sizes, count = self.sizes, self.tiling.keys
        head = sizes.head(lax.div(self.head, sizes.group))
        places = key_at(self.top + jnp.arange(self.tiling.queries), sizes.stride)

        def step(tile: Array, carry: Any, masked: bool) -> Any:
            some = pl.ds(tile * count, count)
            keys, values = self.k[self.row, some, head], self.v[self.row, some, head]
            scores = _dot(self.q, keys, 1)
            if masked:
                indices = some.start + jnp.arange(count)
                scores = _masked(scores, self.first[:, None], indices[None], places[:, None])
            return visit(scores, keys, values, carry)

        end = sizes.in_keys(self.top + self.tiling.queries)
        met = lax.div(self.first.min(), count), pl.cdiv(end, count)
        whole = pl.cdiv(self.first.max(), count), lax.div(key_at(self.top, sizes.stride) + 1, count)
        return _fold(step, met, whole, carry)


def _mix(sizes: _Passes, tiling: _Tiling, *refs: Any) -> None:
    """The forward kernel: an online softmax, whose weights are multiplied by the values."""
    tile, (out, log_sums) = _QueryTile(sizes, tiling, *refs[:4]), refs[4:]

    def visit(scores: Array, _: Array, values: Array, carry: Any) -> tuple[Array, Array, Array]:
        mixed, highest, total = carry
        new = jnp.maximum(highest, scores.max(axis=1) * sizes.to_exponent)
        weights, decay = sizes.weights(scores, new[:, None]), jnp.exp2(highest - new)
        mixed = mixed * decay[:, None] + _dot(weights.astype(values.dtype), values, 0)
        return mixed, new, total * decay + weights.sum(axis=1)

    zeros = jnp.zeros(tiling.queries, jnp.float32)
    nothing = jnp.zeros(tile.q.shape, jnp.float32), zeros + NOTHING, zeros
    mixed, highest, total = tile.fold(visit, nothing)
    out[tile.in_matrix] = (mixed * (1 / total)[:, None]).astype(out.dtype)
    log_sums[tile.in_vector] = highest + jnp.log2(total)


def _query_gradient(sizes: _Passes, tiling: _Tiling, *refs: Any) -> None:
    """The kernel for the gradient of a tile of queries."""
    tile, (gradients, *vectors, out) = _QueryTile(sizes, tiling, *refs[:4]), refs[4:]
    g, (log_sums, deltas) = gradients[tile.in_matrix], (x[tile.in_vector] for x in vectors)

    def visit(scores: Array, keys: Array, values: Array, dq: Array) -> Array:
        dscores = sizes.weights(scores, log_sums[:, None]) * (_dot(g, values, 1) - deltas[:, None])
        return dq + _dot(dscores.astype(keys.dtype), keys, 0)

    dq = tile.fold(visit, jnp.zeros(g.shape, jnp.float32))
    out[tile.in_matrix] = (dq * sizes.scale).astype(out.dtype)


def _key_gradients(sizes: _Passes, tiling: _Tiling, *refs: Any) -> None:
    """The kernel for the gradients of a tile of keys and values. Its scores have a row a key.

    A step takes a span of queries in one head. The group's heads come before the next span.
    """
    q, k, v, first, g, log_sums, deltas, cuts, ends, dk_out, dv_out = refs
    key_head, tile, row = map(pl.program_id, range(3))
    top, count, group = tile * tiling.keys, tiling.queries, sizes.group
    own = row, pl.ds(top, tiling.keys), sizes.head(key_head)
    keys, values = k[own], v[own]

    def step(index: Array, sums: tuple[Array, Array], masked: bool) -> tuple[Array, Array]:
        some = pl.ds(lax.div(index, group) * count, count)
        head = key_head * group + lax.rem(index, group)
        queries, gradients = q[row, some, sizes.head(head)], g[row, some, sizes.head(head)]
        scores = _dot(keys, queries, 1)
        if masked:
            indices = top + jnp.arange(tiling.keys)
            places = key_at(some.start + jnp.arange(count), sizes.stride)
            scores = _masked(scores, first[row, some][None], indices[:, None], places[None])
        weights = sizes.weights(scores, log_sums[row, head, some][None])
        dv = sums[1] + _dot(weights.astype(gradients.dtype), gradients, 0)
        dscores = weights * (_dot(values, gradients, 1) - deltas[row, head, some][None])
        return sums[0] + _dot(dscores.astype(queries.dtype), queries, 0), dv

    # The first query that stands at or after a key has the index `key // stride`.
    start, past = lax.div(top, sizes.stride), lax.div(top + tiling.keys - 1, sizes.stride)
    met = lax.div(start, count) * group, ends[row, tile] * group
    whole = pl.cdiv(past, count) * group, cuts[row, tile] * group
    dk, dv = _fold(step, met, whole, (jnp.zeros(keys.shape, jnp.float32),) * 2)
    dk_out[own], dv_out[own] = (dk * sizes.scale).astype(k.dtype), dv.astype(v.dtype)


def _fold(step: Any, met: tuple[Array, Array], whole: tuple[Array, Array], carry: Any) -> Any:
    """Pass `carry` through `step(index, carry, masked)`, for each index in the range `met`.

    Those in the range `whole` need no mask. They have a loop of their own, since Triton turns a
    branch into selects, and then also sends the weights through shared memory.
    """
    inside = jnp.maximum(whole[1] - whole[0], 0)

    def at_an_edge(index: Array, carry: Any) -> Any:
        return step(jnp.where(index < whole[0], index, index + inside), carry, masked=True)

    carry = lax.fori_loop(met[0], met[1] - inside, at_an_edge, carry)
    return lax.fori_loop(*whole, functools.partial(step, masked=False), carry)


def _first_cut(latest: Array, tiles: int, size: int) -> Array:
    """Return, for each tile of `size` keys, the first span with a query that misses its start."""
    cut = latest[:, None] > size * jnp.arange(tiles)[None, :, None]
    return jnp.where(cut, jnp.arange(latest.shape[1])[None, None], latest.shape[1]).min(-1)


def _dot(a: Array, b: Array, axis: int) -> Array:
    """Contract the columns of `a` with this axis of `b`, into float32."""
    return lax.dot_general(a, b, (((1,), (axis,)), ((), ())), preferred_element_type=jnp.float32)


def _masked(scores: Array, first: Array, key: Array, last: Array) -> Array:
    return jnp.where((first <= key) & (key <= last), scores, -jnp.inf)
