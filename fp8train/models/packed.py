"""Where the tokens of a packed row stand, and which of them are scored."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fp8train.data import flags
from fp8train.precision.linear import blank


class Places(NamedTuple):
    """Where each token of some rows stands. None stands for rows that are each one whole text."""

    positions: Int[Array, "batch seq"] | None  # each token's, within its document
    real: Bool[Array, "batch seq"] | None  # False for padding
    capacity: float | None = None  # of each expert, in a pass that may drop tokens
    cursor: Int[Array, ""] | None = None  # in decoding, the column of a ring that this step writes
    lengths: Int[Array, "batch seq"] | None = None  # of each token's text, if that goes on
    lent: Any = None  # what an earlier layer of this mixer has lent: see `Mixer.lend`
    experts: Int[Array, "batch seq chosen"] | None = None  # to take again in this layer, or -1

    def positions_in(self, x: Array) -> Int[Array, "#batch seq"]:
        """Return the position of each token of `x` in its document, which starts at 0."""
        return jnp.arange(x.shape[1])[None] if self.positions is None else self.positions

    def lengths_in(self, x: Array) -> Int[Array, "#batch seq"]:
        """Return the length of the document of each token of `x`.

        >>> Places(jnp.array([[0, 1, 0, 1, 2]]), None).lengths_in(jnp.zeros((1, 5))).tolist()
        [[2, 2, 3, 3, 3]]
        """
        if self.lengths is not None:
            return self.lengths
        positions, index = self.positions_in(x), jnp.arange(x.shape[1])[None]
        is_last = jnp.pad(positions[:, 1:], [(0, 0), (0, 1)]) == 0
        ends = jax.lax.cummin(jnp.where(is_last, index, x.shape[1]), axis=1, reverse=True)
        return positions + ends - index + 1

    def blank(self, x: Array) -> Array:
        """Zero the padding of `x`. A block keeps it zero, in both passes."""
        return blank(x, self.real)


PLAIN = Places(None, None)
"""Each row is one text, from its start, with no padding."""


def unpack(
    rows: Int[Array, "batch seq_plus_one"],
) -> tuple[Int[Array, "batch seq_plus_one"], Places, Bool[Array, "batch seq"]]:
    """Return the rows' ids, the places of the inputs, and which targets are scored.

    >>> row = [7, 8, 9 | flags.FIRST | flags.UNSCORED, 5, flags.PADDING, flags.PADDING]
    >>> ids, places, scored = unpack(jnp.array([row]))
    >>> places.positions.tolist(), scored.astype(int).tolist()
    ([[0, 1, 0, 1, 0]], [[1, 0, 1, 0, 0]])
    """
    inputs, index = rows[:, :-1], jnp.arange(rows.shape[1] - 1)[None]
    starts = jax.lax.cummax(jnp.where(inputs & flags.FIRST != 0, index, 0), axis=1)
    places = Places(index - starts, inputs & flags.EMPTY == 0)
    return rows & flags.ID, places, rows[:, 1:] & flags.UNSCORED == 0


def scored_share(rows: Int[Array, "*batch seq_plus_one"]) -> Float[Array, ""]:
    return (rows[..., 1:] & flags.UNSCORED == 0).mean(dtype=jnp.float32)
