"""Sends the host's arrays to their shards, on any number of processes.

`jax.device_put` would first gather the whole array from every process, to compare them.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

HOST = "pinned_host"
"""The kind of memory in which the host keeps arrays for a device."""


def put(tree: Any, sharding: Sharding) -> Any:
    """Place a tree of host arrays, which are the same on every process, under `sharding`."""

    def one(x: Any) -> jax.Array:
        x = np.asarray(x)
        return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])

    return jax.tree.map(one, tree)


def zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda x: put(np.zeros(x.shape, x.dtype), x.sharding), shapes)


def shard_bytes(tree: Any) -> int:
    """Return the bytes that one device holds of a tree of arrays, real or abstract."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def own_rows(batch: jax.ShapeDtypeStruct) -> list[int]:
    """Return which of a step's rows this process's devices hold.

    `batch` is microbatches of rows.
    """
    numbers = np.arange(batch.shape[0] * batch.shape[1]).reshape(batch.shape[:2])
    shards = batch.sharding.addressable_devices_indices_map(batch.shape).values()
    return sorted({int(row) for shard in shards for row in numbers[shard[:2]].flat})


def put_own_rows(rows: np.ndarray, batch: jax.ShapeDtypeStruct) -> jax.Array:
    """Build the global batch from the `own_rows` that each process gives."""
    local = rows.reshape(batch.shape[0], -1, *batch.shape[2:])
    return jax.make_array_from_process_local_data(batch.sharding, local, batch.shape)
