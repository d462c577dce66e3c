"""Writes to the KV cache, a ring buffer of slots x heads x capacity x features.

All slots share one cursor, so a step writes one column. `benchmarks/cache_writes.py` holds these
two writes against their alternatives.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import lax

if TYPE_CHECKING:  # The benchmark runs where only JAX is installed.
    from jaxtyping import Array, Int, Shaped

    Ring = Shaped[Array, "slots heads capacity features"]
    Index = Int[Array, ""]

FP8, BF16 = jnp.dtype("float8_e4m3fn"), jnp.dtype("bfloat16")

# To write to an array of narrow floats, XLA on a CPU widens all of it. Their bits it leaves alone.
CPU_HOLDERS: dict[np.dtype, np.dtype] = {BF16: jnp.dtype("uint16"), FP8: jnp.dtype("uint8")}


def write_token(ring: Ring, token: Shaped[Array, "slots heads 1 features"], cursor: Index) -> Ring:
    return lax.dynamic_update_slice_in_dim(ring, token, cursor, axis=2)


def insert_prompt(
    ring: Ring, prompt: Shaped[Array, "heads length features"], slot: Index, cursor: Index
) -> Ring:
    """Write a prompt's keys or values into one slot, ending just before `cursor`."""
    places = columns(ring, prompt, cursor)
    return lax.scatter(
        ring,
        jnp.stack([jnp.broadcast_to(slot, places.shape), places], axis=-1),
        prompt,
        lax.ScatterDimensionNumbers(
            update_window_dims=(0, 2),
            inserted_window_dims=(0, 2),
            scatter_dims_to_operand_dims=(0, 2),
        ),
        unique_indices=True,
        mode="promise_in_bounds",
    )


def columns(
    ring: Ring, prompt: Shaped[Array, "heads length features"], cursor: Index
) -> Int[Array, "length"]:
    """Return the columns of a prompt that ends just before `cursor`. They may wrap around."""
    return (cursor - prompt.shape[1] + jnp.arange(prompt.shape[1])) % ring.shape[2]


def ages(capacity: int, cursor: Index) -> Int[Array, "capacity"]:
    """Return how many steps before the one at `cursor` each column was written.

    >>> ages(4, jnp.int32(1)).tolist()
    [1, 0, 3, 2]
    """
    return (cursor - jnp.arange(capacity)) % capacity
