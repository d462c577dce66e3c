"""Writes an export's tensors as safetensors, a shard at a time."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from fp8train.errors import Failure, UsageError, first_line
from fp8train.files import write_atomically
from fp8train.hub import INDEX
from fp8train.models import quantized

Shard = dict[str, np.ndarray]


def write_json(path: Path, values: dict[str, Any]) -> None:
    """Write a JSON file for people to read."""
    write_atomically(path, json.dumps(values, indent=2) + "\n")


def shards_of(groups: Iterable[Shard], most: float) -> Iterator[Shard]:
    """Gather groups of tensors into shards of at most so many bytes, or of one group."""
    shard: Shard = {}
    size = 0
    for arrays in groups:
        if shard and size + sum(x.nbytes for x in arrays.values()) > most:
            yield shard
            shard.clear()
            size = 0
        shard |= arrays
        size += sum(x.nbytes for x in arrays.values())
    yield shard


def in_type(name: str, array: np.ndarray, dtype: str | None) -> np.ndarray:
    """Convert the tensor `name` to a wide type. With none, it keeps its own."""
    with np.errstate(over="ignore"):
        array = array.astype(jnp.dtype(dtype or array.dtype), copy=False)
    if dtype == "float16" and not np.isfinite(array).all():
        raise UsageError(f"{name} does not fit float16. Use --dtype bfloat16.")
    return np.ascontiguousarray(array)


def write_weights(folder: Path, shards: Iterable[Shard], single: str) -> dict[str, Any]:
    """Write the shards and their index. A shard's name holds their count, so it comes last."""
    contents: list[list[str]] = []
    dtype, parameters, size = None, 0, 0
    for shard in shards:
        path = folder / str(len(contents))
        try:
            safetensors.numpy.save_file(shard, path, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise Failure(f"could not write the weights: {first_line(error)}.") from error
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private.
        with path.open("rb") as file:
            os.fsync(file.fileno())
        contents.append(list(shard))
        dtype = dtype or next(iter(shard.values())).dtype.name
        parameters += sum(_parameters(*tensor) for tensor in shard.items())
        size += sum(x.nbytes for x in shard.values())
    count = len(contents)
    places: dict[str, str] = {}
    for number, names in enumerate(contents):
        name = single if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
        (folder / str(number)).rename(folder / name)
        places |= dict.fromkeys(names, name)
    if count > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
    return {"dtype": dtype, "parameters": parameters, "bytes": size}


def _parameters(name: str, array: np.ndarray) -> int:
    if name.endswith((quantized.BLOCK_SCALES, quantized.WEIGHT_GLOBAL, quantized.INPUT_GLOBAL)):
        return 0
    return array.size * (2 if name.endswith(quantized.PACKED) else 1)
