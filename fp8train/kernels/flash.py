"""Flash attention on one device, in which each query sees the keys from its own first one on.

That serves packed documents and sliding windows, with no mask in memory. A block takes 64 queries
or 64 keys, and visits only the tiles of the other kind that they meet. The backward pass has one
kernel for the queries and one for the keys and values, so no two blocks add to one number.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from fp8train.kernels.frames import Frame, Stream, frame_for

TILE = 64
LARGEST_HEAD = 128  # Beyond it, a tile's two gradients do not fit in registers.
_SCORES = (TILE, TILE)
_NOTHING = -1e30  # A running maximum before any key is seen. Infinity would give NaN.


def attention(
    q: Float[Array, "batch seq heads dim"],
    k: Float[Array, "batch seq kv_heads dim"],
    v: Float[Array, "batch seq kv_heads dim"],
    reach: Int[Array, "batch seq"],
    interpret: Any,
) -> Array:
    """Each query attends to itself and to the `reach` tokens before it."""
    _, length, heads, dim = q.shape
    # Zeros fill the tiles. A query that is added so sees only itself.
    spare = [(0, 0), (0, -length % TILE), (0, 0), (0, -dim % TILE)]
    q, k, v = (jnp.pad(x, spare) for x in (q, k, v))
    first = jnp.maximum(jnp.arange(q.shape[1])[None] - jnp.pad(reach, spare[:2]), 0)
    kernels = _Kernels(heads, heads // k.shape[2], q.shape[3], dim**-0.5, interpret)
    mixed = _attention(kernels, *(lax.collapse(x, 2) for x in (q, k, v)), first)
    return mixed.reshape(q.shape)[:, :length, :, :dim]


@dataclass(frozen=True)
class _Kernels:
    """Their arrays are batch x length x (heads x dim). Exponentials and log-sums are in base 2."""

    heads: int
    group: int
    dim: int
    scale: float
    interpret: Any

    def forward(self, q: Array, k: Array, v: Array, first: Array) -> tuple[Array, Any]:
        frame = frame_for(self.interpret)

        def flash_forward(*refs: Any, fetched: Any = None) -> None:
            q_ref, k_ref, v_ref, first_ref, starts, out, log_sums = refs
            block = _QueryBlock(self, frame, first_ref, starts)
            (queries,) = frame.fetch([block.of(q_ref)], fetched)

            def visit(step: Array, keys: Any, values: Any, carry: Any) -> Any:
                mixed, highest, total = carry
                scores = block.scores(queries, keys, step)
                new = jnp.maximum(highest, scores.max(axis=1))
                weights = jnp.exp2(scores - frame.spread(new, 0, _SCORES))
                decay = jnp.exp2(highest - new)
                mixed *= frame.spread(decay, 0, mixed.shape)
                mixed = frame.add_dot(mixed, weights.astype(q.dtype), values)
                return mixed, new, total * decay + weights.sum(axis=1)

            empty = (self._zeros(frame), frame.full((TILE,), _NOTHING), frame.full((TILE,), 0))
            mixed, highest, total = block.fold(visit, (k_ref, v_ref), empty)
            log_sums[block.row, block.head, block.rows] = highest + jnp.log2(total)
            frame.send([mixed / frame.spread(total, 0, mixed.shape)], [block.of(out)], fetched)

        results = [(q.shape, q.dtype), ((len(q), self.heads, q.shape[1]), "float32")]
        arrays = (q, k, v, first, _starts(first))
        mixed, log_sums = self._launch(frame, flash_forward, arrays, results, self.heads, 1)
        return mixed, (q, k, v, first, mixed, log_sums)

    def backward(self, kept: Any, g: Array) -> tuple[Array, Array, Array, None]:
        q, k, v, first, mixed, log_sums = kept
        products = g.astype(jnp.float32) * mixed.astype(jnp.float32)
        overlaps = products.reshape(*g.shape[:2], self.heads, -1).sum(-1).swapaxes(1, 2)
        arrays = (q, k, v, g, log_sums, overlaps, first)
        dk, dv = self._keys_gradients(*arrays)
        return self._queries_gradient(*arrays), dk, dv, None

    def _queries_gradient(self, *arrays: Array) -> Array:
        frame, q = frame_for(self.interpret), arrays[0]

        def flash_queries(*refs: Any, fetched: Any = None) -> None:
            q_ref, k_ref, v_ref, g_ref, *by_query, first_ref, starts, out = refs
            block = _QueryBlock(self, frame, first_ref, starts)
            queries, g = frame.fetch([block.of(q_ref), block.of(g_ref)], fetched)
            at = (block.row, block.head, block.rows)
            log_sums, overlaps = (frame.load_vector(ref.at[at], 0) for ref in by_query)

            def visit(step: Array, keys: Any, values: Any, dq: Array) -> Array:
                scores = block.scores(queries, keys, step)
                weights = jnp.exp2(scores - frame.spread(log_sums, 0, _SCORES))
                slopes = frame.dot_transposed(g, values) - frame.spread(overlaps, 0, _SCORES)
                return frame.add_dot(dq, (weights * slopes).astype(q.dtype), keys)

            dq = block.fold(visit, (k_ref, v_ref), self._zeros(frame))
            frame.send([dq * self.scale], [block.of(out)], fetched)

        arrays += (_starts(arrays[-1]),)
        return self._launch(frame, flash_queries, arrays, [(q.shape, q.dtype)], self.heads, 2)[0]

    def _keys_gradients(self, *arrays: Array) -> Any:
        """Its scores are transposed: a row for each key."""
        frame, k = frame_for(self.interpret), arrays[1]

        def flash_keys(*refs: Any, fetched: Any = None) -> None:
            q_ref, k_ref, v_ref, g_ref, log_sums, overlaps, first, stops, *outs = refs
            row, tile, key_head = map(frame.place, range(3))
            own = (row, pl.ds(tile * TILE, TILE), pl.ds(key_head * self.dim, self.dim))
            keys, values = frame.fetch([k_ref.at[own], v_ref.at[own]], fetched)
            count = stops[row, tile] - tile

            def index(step: Array) -> tuple[Array, Array, Array]:
                """Each head of the group in turn, from the diagonal on."""
                return (
                    row,
                    tile + lax.rem(step, count),
                    key_head * self.group + lax.div(step, count),
                )

            def visit(step: Array, queries: Any, g: Any, carry: Any) -> Any:
                (dk, dv), (_, other, head) = carry, index(step)

                def by_query(ref: Any, *at: Array) -> Array:
                    vector = frame.load_vector(ref.at[*at, pl.ds(other * TILE, TILE)], 1)
                    return frame.spread(vector, 1, _SCORES)

                scores = frame.dot_transposed(keys, queries)
                scores = self.visible(frame, scores, by_query(first, row), (tile, other), 0)
                weights = jnp.exp2(scores - by_query(log_sums, row, head))
                dv = frame.add_dot(dv, weights.astype(k.dtype), g)
                slopes = frame.dot_transposed(values, g) - by_query(overlaps, row, head)
                return frame.add_dot(dk, (weights * slopes).astype(k.dtype), queries), dv

            streams = [(ref, index, (None, TILE, self.dim)) for ref in (q_ref, g_ref)]
            dk, dv = frame.fold(visit, count * self.group, streams, (self._zeros(frame),) * 2)
            frame.send([dk * self.scale, dv], [out.at[own] for out in outs], fetched)

        arrays += (_stops(_starts(arrays[-1])),)
        results = [(k.shape, k.dtype)] * 2
        return self._launch(frame, flash_keys, arrays, results, self.heads // self.group, 2)

    def visible(
        self, frame: Frame, scores: Array, first: Array, tiles: tuple[Array, Array], key_axis: int
    ) -> Array:
        """Scores as exponents, masked. `tiles` number those of their rows and their columns."""
        places = [frame.indices(_SCORES, axis) + tiles[axis] * TILE for axis in (0, 1)]
        key, query = places[key_axis], places[1 - key_axis]
        scaled = scores * (self.scale * math.log2(math.e))
        return jnp.where((first <= key) & (key <= query), scaled, -jnp.inf)

    def _zeros(self, frame: Frame) -> Array:
        return frame.full((TILE, self.dim), 0)

    def _launch(
        self, frame: Frame, body: Any, arrays: Any, results: Any, heads: int, held: int
    ) -> Any:
        """A block holds `held` tiles of its own."""
        q = arrays[0]
        tiles = [frame.shared((TILE, self.dim), q.dtype, self.dim)] * held
        grid = (len(q), q.shape[1] // TILE, heads)
        return frame.launch(
            body,
            arrays,
            results,
            grid,
            trips=(grid[1] / 2 * self.heads / heads,),
            fetched=frame.landing(tiles),
        )


class _QueryBlock:
    """Inside a kernel: this block's queries, and the keys that they meet."""

    def __init__(self, kernels: _Kernels, frame: Frame, first: Any, starts: Any) -> None:
        self.kernels, self.frame = kernels, frame
        self.row, self.head = frame.place(0), frame.place(2)
        self.tile = starts.shape[1] - 1 - frame.place(1)  # The longest loops start first.
        self.rows = pl.ds(self.tile * TILE, TILE)
        self.start = starts[self.row, self.tile]
        self.first = frame.load_vector(first.at[self.row, self.rows], 0)

    def of(self, ref: Any) -> Any:
        return ref.at[self.row, self.rows, pl.ds(self.head * self.kernels.dim, self.kernels.dim)]

    def scores(self, queries: Any, keys: Any, step: Array) -> Array:
        frame, tiles = self.frame, (self.tile, self.start + step)
        first = frame.spread(self.first, 0, _SCORES)
        return self.kernels.visible(frame, frame.dot_transposed(queries, keys), first, tiles, 1)

    def fold(self, visit: Any, refs: tuple[Any, Any], carry: Any) -> Any:
        def index(step: Array) -> tuple[Array, Array, Array]:
            return self.row, self.start + step, lax.div(self.head, self.kernels.group)

        streams: list[Stream] = [(ref, index, (None, TILE, self.kernels.dim)) for ref in refs]
        return self.frame.fold(visit, self.tile + 1 - self.start, streams, carry)


def _starts(first: Int[Array, "batch seq"]) -> Int[Array, "batch tiles"]:
    """For each tile of queries, the first tile of keys that it sees."""
    return first.reshape(len(first), -1, TILE).min(-1) // TILE


def _stops(starts: Int[Array, "batch tiles"]) -> Int[Array, "batch tiles"]:
    """For each tile of keys, the tile of queries after the last that sees it."""
    tiles = jnp.arange(starts.shape[1])[None, None]
    return jnp.where(starts[:, None] <= tiles.mT, tiles + 1, 0).max(-1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(kernels: _Kernels, q: Array, k: Array, v: Array, first: Array) -> Array:
    return kernels.forward(q, k, v, first)[0]


_attention.defvjp(_Kernels.forward, _Kernels.backward)
