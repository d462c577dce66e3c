"""Where the tokens of a packed row stand, and which of them are scored."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fp8train.data import flags
from fp8train.models.attention import Reach


class Places(NamedTuple):
    positions: Int[Array, "batch seq"] | None  # each token's, within its document
    real: Bool[Array, "batch seq"] | None  # False for padding

    def reach(self, limit: Array | int | None, shape: tuple[int, ...]) -> Reach:
        """Back to the start of each token's document, but no further than `limit`."""
        if limit is None:
            return self.positions
        if self.positions is None:
            return jnp.full(shape, limit)
        return jnp.minimum(self.positions, limit)


PLAIN = Places(None, None)
"""Each row is one text, from its start, with no padding."""


def unpack(
    rows: Int[Array, "batch seq_plus_one"],
) -> tuple[Int[Array, "batch seq_plus_one"], Places, Bool[Array, "batch seq"]]:
    """The rows' ids, the places of the inputs, and which targets are scored.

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
