"""Attention on rows that are split along the mesh axis "context".

The devices trade their parts of a row for all of it, in some of the heads (as in DeepSpeed-Ulysses,
2023). Devices that are left over share heads, and deal out the queries in turn: each takes a
*stripe* (Brandon et al., 2023). So all have the same work, wherever documents and windows begin.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from fp8train.kernels.attention import Keys, Queries, Reach, Sinks
from fp8train.parallel.context import context_axes, part_count, per_part
from fp8train.parallel.layout import Axes, shard_count

EXCHANGE = "exchange_heads"
"""The named scope of the collectives that carry queries, keys, values and results."""

_KEYS: Axes = ("batch", "length", "heads", None)
_QUERIES: Axes = (*_KEYS, None)

Attend = Callable[[Queries, Keys, Keys, Reach, Sinks], Queries]


def split_attention(
    attend: Attend, q: Queries, k: Keys, v: Keys, reach: Reach, sinks: Sinks
) -> Queries:
    """Compute causal attention over split rows. `attend` computes it on one device."""
    heads = k.shape[2] // shard_count("heads", k.shape[2])
    deal = _Deal.of(context_axes(), part_count(), heads, q.shape[3])
    optional = (reach, _KEYS[:2]), (sinks, _KEYS[2:])

    def local(q: Queries, k: Keys, v: Keys, *present: Array) -> tuple[Queries]:
        rest = iter(present)
        reach, sinks = (None if x is None else next(rest) for x, _ in optional)
        return (deal.attend(attend, q, k, v, reach, sinks),)

    arguments = [(q, _QUERIES), (k, _KEYS), (v, _KEYS), *optional]
    result = (*q.shape[:-1], v.shape[-1]), _QUERIES
    given = [(x, axes) for x, axes in arguments if x is not None]
    return per_part(local, given, [result], deal.stripes)[0]


@dataclass(frozen=True)
class _Deal:
    """How the devices along `axes` share the work: as a grid of these three sizes."""

    axes: tuple[str, ...]
    by_key: int  # shares of the key heads
    by_query: int  # shares of each key head's queries
    stripes: int

    @classmethod
    def of(cls, axes: tuple[str, ...], devices: int, heads: int, group: int) -> "_Deal":
        """Share out heads as far as they divide, since that sends the fewest keys."""
        by_key = math.gcd(heads, devices)
        by_query = math.gcd(group, devices // by_key)
        return cls(axes, by_key, by_query, devices // by_key // by_query)

    def attend(
        self, attend: Attend, q: Queries, k: Keys, v: Keys, reach: Reach, sinks: Sinks
    ) -> Queries:
        """Attend in two halves, so that one travels beside the other's work.

        They are halves of this device's heads, or of its rows if it has one head. The arrays are
        this device's part of the rows, and so is the result.
        """
        grid = (self.by_key, self.by_query, self.stripes)
        *head_share, stripe = _place(lax.axis_index(self.axes), grid)
        (rows, length, heads, group, _), shape = q.shape, q.shape[:-1]
        sizes = (self.by_key, heads // self.by_key, self.by_query, group // self.by_query)
        q = q.reshape(rows, length // self.stripes, self.stripes, *sizes, -1)
        k, v = (x.reshape(rows, length, *sizes[:2], -1) for x in (k, v))
        reach = self._reach(reach, rows, length, stripe)
        if sinks is not None:
            sinks = _picked(_picked(sinks.reshape(sizes), head_share[1], 2), head_share[0], 0)

        def mixed(q: Array, k: Keys, v: Keys, reach: Reach, sinks: Sinks) -> Array:
            return self._back(attend(self._queries(q), k, v, reach, sinks))

        keys = functools.partial(self._keys, stripe=stripe)
        if sizes[1] > 1:
            halves = zip(*map(_halves, (q, k, v, sinks), (4, 3, 3, 0)), strict=True)
            axis, found = 4, [mixed(a, keys(b), keys(c), reach, d) for a, b, c, d in halves]
        elif sizes[3] > 1:
            k, v, halves = keys(k), keys(v), zip(_halves(q, 6), _halves(sinks, 1), strict=True)
            axis, found = 6, [mixed(a, k, v, reach, d) for a, d in halves]
        else:
            halves = zip(
                *(_halves(x, 0) if rows > 1 else [x] for x in (q, k, v, reach)), strict=True
            )
            axis, found = 0, [mixed(a, keys(b), keys(c), d, sinks) for a, b, c, d in halves]
        return jnp.concatenate(found, axis).reshape(*shape, -1)

    def _queries(self, q: Array) -> Queries:
        """Send rows x tokens x stripes x by_key x heads x by_query x group x dim to the devices."""
        return self._joined(lax.collapse(jnp.moveaxis(q, (3, 5, 2), (0, 1, 2)), 0, 3))

    def _back(self, mixed: Queries) -> Array:
        """Undo `_queries`."""
        grid = (self.by_key, self.by_query, self.stripes)
        parts = mixed.reshape(len(mixed), math.prod(grid), -1, *mixed.shape[2:])
        own = self._traded(parts.swapaxes(0, 1))
        return jnp.moveaxis(own.reshape(*grid, *own.shape[1:]), (0, 1, 2), (3, 5, 2))

    def _keys(self, x: Array, stripe: Array) -> Keys:
        """Send rows x tokens x by_key x heads x dim to each device that has queries for them.

        A kernel takes each query to stand at the last of `stripes` keys, so they are moved up.
        """
        own, copies = jnp.moveaxis(x, 2, 0), self.by_query * self.stripes
        if copies > 1:  # The copies' gradients are summed in float32.
            own = jnp.repeat(own.astype(jnp.float32), copies, axis=0).astype(x.dtype)
        whole = self._joined(own)
        if self.stripes == 1:
            return whole
        padded = jnp.pad(whole, [(0, 0), (self.stripes - 1, 0), (0, 0), (0, 0)])
        return lax.dynamic_slice_in_dim(padded, stripe, whole.shape[1], axis=1)

    def _reach(self, reach: Reach, rows: int, length: int, stripe: Array) -> Reach:
        """Return the reach of this device's queries. That of a stripe stops at the row's start."""
        if reach is not None:
            whole = lax.all_gather(reach, self.axes, axis=1, tiled=True)
            return _picked(whole.reshape(rows, -1, self.stripes), stripe, 2)
        if self.stripes == 1:
            return None
        queries = length * self.by_key * self.by_query
        return jnp.broadcast_to(self.stripes * jnp.arange(queries) + stripe, (rows, queries))

    def _joined(self, by_device: Array) -> Array:
        """Send each device its entry, and join the parts that arrive into whole rows."""
        return lax.collapse(self._traded(by_device).swapaxes(0, 1), 1, 3)

    @jax.named_scope(EXCHANGE)
    def _traded(self, by_device: Array) -> Array:
        return lax.all_to_all(by_device, self.axes, 0, 0, tiled=True)


def _place(index: Array, grid: tuple[int, int, int]) -> tuple[Array, Array, Array]:
    return index // (grid[1] * grid[2]), index // grid[2] % grid[1], index % grid[2]


def _picked(x: Array, index: Array, axis: int) -> Array:
    return lax.dynamic_index_in_dim(x, index, axis, keepdims=False)


def _halves(x: Array | None, axis: int) -> list[Any]:
    return [None, None] if x is None else jnp.split(x, [x.shape[axis] // 2], axis)
