"""Reads from a compiled program whether it updates a cache in place."""

import math
from typing import Any

import jax

from fp8train.tools.verify.hlo import instructions

# These name a buffer, or touch only part of it. A fusion is judged by what is inside.
_IN_PLACE = (
    *("parameter", "tuple", "get-tuple-element", "bitcast", "fusion", "while", "call"),
    *("dynamic-update-slice", "scatter"),
)


def cache_faults(compiled: jax.stages.Compiled, cache: Any) -> list[str]:
    """Why a program does not update `cache`, a pytree of shapes, in place and with no copy."""
    shards = [(math.prod(x.sharding.shard_shape(x.shape)), x.dtype) for x in jax.tree.leaves(cache)]
    size, dtype = max(shards, key=lambda shard: shard[0])
    memory: Any = compiled.memory_analysis()
    faults = []
    if memory.alias_size_in_bytes < sum(n * kind.itemsize for n, kind in shards):
        faults.append("not aliased")
    if memory.temp_size_in_bytes >= size * dtype.itemsize:
        faults.append("copy")
    for op in instructions(compiled.as_text() or ""):
        whole = [x for x in op.results if math.prod(x.shape) >= size]
        # A fusion that reads the cache widens it on the way. If it stores that, it is a copy.
        stored = any(op.launched or x.bytes == size * dtype.itemsize for x in whole)
        if stored and op.opcode not in _IN_PLACE:
            faults.append(op.collective or ("copy" if op.opcode == "copy" else "rewrites it all"))
    return list(dict.fromkeys(faults))
