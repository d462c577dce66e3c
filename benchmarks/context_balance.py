"""How evenly the "context" axis spreads attention: the busiest device's work over the mean.

The real exchange runs on virtual devices, and each then counts its work in place of attending.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fp8train.config.mesh import MeshShape, Rules
from fp8train.kernels.attention import key_at, within
from fp8train.kernels.split_attention import split_attention
from fp8train.kernels.tiled_attention import TILE
from fp8train.parallel.devices import local_mesh
from fp8train.parallel.layout import Layout

LENGTH = 32_768


def _pairs(first: jax.Array, last: jax.Array) -> jax.Array:
    """Count the keys that each query sees."""
    return last - first + 1


def _tiles(first: jax.Array, last: jax.Array) -> jax.Array:
    """Count the keys that our kernel multiplies each query by: those of whole tiles."""
    first, last = (x.reshape(len(x), -1, TILE) // TILE for x in (first, last))
    return (TILE * (last.max(-1) - first.min(-1) + 1)).repeat(TILE, axis=1)


def pairs_by_device(
    devices: int,
    kv_heads: int,
    group: int,
    positions: np.ndarray,
    window: int | None,
    count: Callable[[jax.Array, jax.Array], jax.Array] = _pairs,
) -> np.ndarray:
    """Return how many scores each device computes, for rows whose tokens have these positions."""

    def counting(q: jax.Array, k: jax.Array, v: jax.Array, reach: Any, _: Any) -> jax.Array:
        reach = within(reach, window, q)
        last = key_at(jnp.arange(q.shape[1]), k.shape[1] // q.shape[1])[None]
        own = count(last - reach, jnp.broadcast_to(last, reach.shape))
        tally = own[..., None] * (jnp.arange(devices) == jax.lax.axis_index("context"))
        return jnp.broadcast_to(tally[:, :, None, None], (*q.shape[:-1], devices))

    def tallies(reach: jax.Array) -> jax.Array:
        k = jnp.zeros((*reach.shape, kv_heads, devices))
        return split_attention(counting, k[:, :, :, None].repeat(group, 3), k, k, reach, None)

    layout = Layout(local_mesh(MeshShape(context=devices)), Rules())
    return np.asarray(layout.jit(tallies)(positions), np.int64).sum((0, 1, 2, 3))


def main() -> None:
    index, rng = np.arange(LENGTH, dtype=np.int32)[None], np.random.default_rng(0)
    starts = np.where(rng.random(index.shape) < 1 / 2000, index, 0)
    packed = index - np.maximum.accumulate(starts, axis=1)
    rows = {"plain": (index, None), "packed": (packed, None), "window of 128": (index, 127)}
    local_mesh((16, 1))
    print(f"{'devices':<9}{'heads':<7}{'rows':<15}{'scores':<8}{'in tiles':<10}tiles over scores")
    for (devices, heads, group), kind in itertools.product(
        [(4, 2, 2), (8, 1, 2), (16, 1, 1)], rows
    ):
        pairs, tiles = (
            pairs_by_device(devices, heads, group, *rows[kind], count) for count in (_pairs, _tiles)
        )
        busiest = "".join(f"{x.max() / x.mean():<9.4f}" for x in (pairs, tiles))
        print(f"{devices:<9}{heads * group:<7}{kind:<15}{busiest}{tiles.sum() / pairs.sum():.2f}")


if __name__ == "__main__":
    main()
