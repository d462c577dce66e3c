"""Lays the tokens that reach one device out in rows, for its experts.

Each pair of a token and one of its experts has a row, and an expert's rows fill whole tiles. The
tiles are worked through in rounds of a fixed size, so any routing fits and no token is dropped.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fp8train.kernels.gemm_jobs import group_of
from fp8train.numerics.blocks import BLOCK

HEADROOM = 1.25
"""A round has rows for so many times the pairs that even routing brings."""

_FEWEST_ROWS, _MOST_ROWS = 16, 4096  # in a tile


class Room(NamedTuple):
    """The size of a round, and how many the worst routing needs."""

    tiles: int
    height: int
    rounds: int

    @classmethod
    def of(cls, tokens: int, chosen: int, experts: int, among: int, height: int) -> "Room":
        """Size a round for a device with `experts` of a layer's `among`. A token picks `chosen`.

        >>> Room.of(32768, chosen=8, experts=16, among=128, height=128)
        Room(tiles=335, height=128, rounds=7)
        """

        def tiles(pairs: int) -> int:
            return min(pairs, (pairs + experts * (height - 1)) // height)

        worst = tiles(tokens * min(chosen, experts))
        usual = min(tiles(math.ceil(HEADROOM * tokens * chosen * experts / among)), worst)
        return cls(usual, height, -(-worst // usual))


def tile_height(share: int) -> int:
    """Choose the rows of a tile for a loop of plain matmuls, if an expert expects `share` rows."""
    fewest = BLOCK if share >= BLOCK else _FEWEST_ROWS  # A block's scale spans that many.
    return min(max(fewest, 1 << (share // 8).bit_length()), _MOST_ROWS)


class Round(NamedTuple):
    """The row of each pair of a token and an expert, in one round."""

    row: Int[Array, "tokens chosen"]  # past the last, for a pair that is not in this round
    pair: Int[Array, "tiles rows"]  # the inverse, and past the last for an empty row
    ends: Int[Array, "experts"]  # the count of tiles up to each one's last

    @property
    def expert(self) -> Int[Array, "tiles"]:
        """Each tile's expert. The spare tiles go with the last one."""
        return group_of(self.ends[:-1], len(self.pair))

    @property
    def filled(self) -> Float[Array, "tiles"]:
        """The share of each tile's rows that are tokens."""
        return (self.pair < self.row.size).mean(1, dtype=jnp.float32)

    def of_tokens(self, x: Float[Array, "tokens width"]) -> Float[Array, "tiles rows width"]:
        """Gather each row's token. An empty row gets zeros."""
        return x.at[self.pair // self.row.shape[1]].get(mode="fill", fill_value=0)

    def of_pairs(self, x: Float[Array, "tokens chosen"]) -> Float[Array, "tiles rows"]:
        """Gather a number of each row's pair, such as its gate. An empty row gets zero."""
        return x.ravel().at[self.pair].get(mode="fill", fill_value=0)

    def by_pair(self, x: Float[Array, "tiles rows"]) -> Float[Array, "tokens chosen"]:
        """Gather a number of each pair's row: the inverse of `of_pairs`."""
        return x.ravel().at[self.row].get(mode="fill", fill_value=0)


class Seating(NamedTuple):
    """The rows of all rounds, in the order of the experts and then of the tokens."""

    row: Int[Array, "tokens chosen"]  # -1 for a pair whose expert is not here
    ends: Int[Array, "experts"]
    room: Room

    @classmethod
    def of(cls, chosen: Int[Array, "tokens chosen"], experts: int, room: Room) -> "Seating":
        """Seat the pairs whose expert is from 0 to `experts - 1`. A token's experts differ.

        >>> Seating.of(jnp.array([[2], [0], [3], [2]]), 3, Room(3, 16, 1)).row.ravel().tolist()
        [16, 0, -1, 17]
        """
        wants = chosen[:, :, None] == jnp.arange(experts)[None, None]
        queue = jnp.cumsum(wants.any(1), axis=0, dtype=jnp.int32)
        taken = -(-queue[-1] // room.height)
        ends = jnp.cumsum(taken)
        places = queue + ((ends - taken) * room.height)[None]  # counted from 1
        return cls(jnp.where(wants, places[:, None], 0).sum(-1) - 1, ends, room)

    @property
    def rounds(self) -> Array:
        """The number of rounds that this routing needs."""
        return -(-self.ends[-1] // self.room.tiles)

    def round(self, number: Array | int) -> Round:
        (tiles, height, _), pairs = self.room, self.row.size
        row, rows = self.row - number * tiles * height, tiles * height
        row = jnp.where((row >= 0) & (row < rows), row, rows)
        pair = jnp.full(rows, pairs).at[row.ravel()].set(jnp.arange(pairs), mode="drop")
        pair = pair.reshape(tiles, height)
        return Round(row, pair, jnp.clip(self.ends - number * tiles, 0, tiles))
