"""The random Hadamard transform, which spreads an outlier over 16 values."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float

SCOPE = "hadamard"
SIZE = 16
GAIN = 1 / math.sqrt(SIZE)
SIGNS = np.array([1, -1, -1, 1, 1, 1, -1, 1, -1, -1, -1, 1, 1, -1, 1, 1], np.float32)
"""Any fixed vector serves, as long as both operands of a dot have the same."""


@jax.named_scope(SCOPE)
def rotate_rows(x: Float[Array, "..."], lead: int) -> Float[Array, "..."]:
    """Mix each 16 rows of `x`, whose first `lead` axes make up its rows. Gives float32.

    It is orthogonal, so a dot over the rows of two such tensors is unchanged. Rows past the last
    whole 16 stay as they are.

    >>> rotate_rows(jnp.eye(17)[:, :1], 1).ravel().tolist() == [0.25] * 16 + [0]
    True
    """
    kept = x.shape[: lead - 1] if x.shape[lead - 1] % SIZE == 0 else ()  # A mesh may split them.
    rows = x.astype(jnp.float32).reshape(math.prod(kept), -1, *x.shape[lead:])
    whole, rest = jnp.split(rows, [rows.shape[1] // SIZE * SIZE], axis=1)
    groups = whole.reshape(len(rows), whole.shape[1] // SIZE, SIZE, *x.shape[lead:])
    matrix = scipy.linalg.hadamard(SIZE, np.float32) * SIGNS[None] * GAIN
    mixed = jnp.einsum("ij,bgj...->bgi...", matrix, groups, precision="highest")
    return jnp.concatenate([mixed.reshape(whole.shape), rest], axis=1).reshape(x.shape)


def butterflies(rows: Sequence[Array]) -> list[Array]:
    """Mix 16 arrays as `rotate_rows` mixes rows, but without the `GAIN`, in four additions each."""
    found = [x if sign > 0 else -x for x, sign in zip(rows, SIGNS, strict=True)]
    for step in (1, 2, 4, 8):
        pairs = ((found[at & ~step], found[at | step], at & step) for at in range(SIZE))
        found = [a - b if second else a + b for a, b, second in pairs]
    return found
