"""Reads from a compiled program whether it updates a cache in place."""

import math
from typing import Any

import jax

from fp8train.analysis.hlo import instructions

# These name a buffer, or touch only part of it. A fusion is judged by what is inside.
_IN_PLACE = (
    *("parameter", "tuple", "get-tuple-element", "bitcast", "fusion", "while", "call"),
    *("dynamic-update-slice", "scatter"),
)


def cache_faults(compiled: jax.stages.Compiled, cache: Any) -> list[str]:
    """Why a program that only writes to `cache`, a pytree of shapes, is not in place."""
    shards = [(math.prod(x.sharding.shard_shape(x.shape)), x.dtype) for x in jax.tree.leaves(cache)]
    largest = max(size for size, _ in shards)
    memory: Any = compiled.memory_analysis()
    faults = []
    if memory.alias_size_in_bytes < sum(size * dtype.itemsize for size, dtype in shards):
        faults.append("not aliased")
    for op in instructions(compiled.as_text() or ""):
        if op.opcode not in _IN_PLACE and any(math.prod(x.shape) >= largest for x in op.results):
            faults.append(op.collective or ("copy" if op.opcode == "copy" else "rewrites it all"))
    return list(dict.fromkeys(faults))
