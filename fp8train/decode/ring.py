"""Writes to a ring of slots x heads x capacity x features.

All slots share one cursor, so a step writes one column. `benchmarks/cache_writes.py` holds these
two writes against their alternatives.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

Ring = Shaped[Array, "slots heads capacity features"]
Index = Int[Array, ""]


def write_token(ring: Ring, token: Shaped[Array, "slots heads 1 features"], cursor: Index) -> Ring:
    return lax.dynamic_update_slice_in_dim(ring, token, cursor, axis=2)


def insert_prompt(
    ring: Ring, prompt: Shaped[Array, "heads length features"], slot: Index, cursor: Index
) -> Ring:
    """Into one slot, so that it ends just before `cursor`. It may wrap around the ring's end."""
    length = prompt.shape[1]
    columns = (cursor - length + jnp.arange(length)) % ring.shape[2]
    return lax.scatter(
        ring,
        jnp.stack([jnp.broadcast_to(slot, columns.shape), columns], axis=-1),
        prompt,
        lax.ScatterDimensionNumbers(
            update_window_dims=(0, 2),
            inserted_window_dims=(0, 2),
            scatter_dims_to_operand_dims=(0, 2),
        ),
        unique_indices=True,
        mode="promise_in_bounds",
    )


def ages(capacity: int, cursor: Index) -> Int[Array, "capacity"]:
    """How many steps before the one at `cursor` each column was written.

    >>> ages(4, jnp.int32(1)).tolist()
    [1, 0, 3, 2]
    """
    return (cursor - jnp.arange(capacity)) % capacity
