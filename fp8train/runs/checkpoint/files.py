"""A checkpoint's files, as Orbax writes and reads them."""

import errno
import logging
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from fp8train.compat import lengthen_orbax_barriers
from fp8train.errors import first_line
from fp8train.models.stored import Part, sharded
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.layout import Layout
from fp8train.parallel.placement import shard_bytes
from fp8train.runs.checkpoint.inventory import find_damage
from fp8train.runs.checkpoint.items import Items, Survey
from fp8train.runs.checkpoint.manifest import Damaged, Manifest
from fp8train.runs.checkpoint.paths import check_readable
from fp8train.runs.mirror.copies import fetch_items

_NO_LIMIT = 10**6  # seconds. `timeout.other` is the limit, once the run waits for a save.
_READ_BACK_BYTES = 2**30  # for each device, at one time


def start_writing(path: Path, items: Items, records: dict[str, Any]) -> Any:
    """Start an asynchronous save, and return Orbax's response.

    The items are in host memory already, and the records are JSON.
    """
    logging.getLogger("absl").addFilter(_is_news)
    lengthen_orbax_barriers(_NO_LIMIT)
    registry = ocp.handlers.local_registry()
    for name in records:
        registry.add(ocp.handlers.JsonHandler, checkpointable_name=name)
    context = ocp.Context()
    context.checkpointables.registry = registry
    context.asynchronous.timeout_secs = _NO_LIMIT
    context.array.saving.enable_pinned_host_transfer = False
    context.array.saving.use_replica_parallel = False  # It would cut its slices on the devices.
    with context:
        return ocp.save_checkpointables_async(path, items | records)


def check_files(checkpoint: Path) -> None:
    check_readable(checkpoint)
    if damage := current_group().decide(lambda: find_damage(checkpoint)):
        raise Damaged(damage)


def load_items(checkpoint: Path, manifest: Manifest, survey: Survey, shapes: Items) -> Items:
    """Load the arrays of `shapes` into their shards. Raises `Damaged` unless each is as saved.

    Each process reads other files, so they compare what they found before any goes on.
    """
    items, damage = {}, None
    try:
        fetch_items(checkpoint, shapes)
        items = _read(checkpoint, shapes)
    except Damaged as error:
        damage = str(error)
    for found in filter(None, current_group().gather(damage)):
        raise Damaged(found)
    for item, arrays in survey(items, items)[0].items():
        for name, record in arrays.items():
            if record != manifest.arrays[item].get(name):
                raise Damaged(f"{item}/{name} does not match its checksum")
    return items


def read_arrays(
    checkpoint: Path,
    manifest: Manifest,
    wanted: Mapping[str, Collection[str]],
    parts: Mapping[str, Part],
    layout: Layout,
) -> Items:
    """Read some arrays of each item in float32, sharded as `parts` say. Raises `Damaged`."""

    def shape(item: str, name: str) -> Any:
        record, axes = manifest.arrays[item][name], parts[name].axes if name in parts else ()
        return sharded(layout, jax.ShapeDtypeStruct(record["shape"], record["dtype"]), axes)

    shapes = {item: {name: shape(item, name) for name in names} for item, names in wanted.items()}
    check_files(checkpoint)
    items = load_items(checkpoint, manifest, Survey(layout), shapes)
    for name in items.get("weights", ()):  # One at a time, so that each frees its bfloat16.
        items["weights"][name] = items["weights"][name].astype("float32").block_until_ready()
    return items


def read_back(checkpoint: Path, written: Items) -> None:
    """Raise `Damaged` unless this process's shards load as they were written. Uses no device."""
    for some in _portions(written):
        found = _read(checkpoint, jax.tree.map(_shape_of, some))
        for item, arrays in some.items():
            for name, x in arrays.items():
                if not _same_bits(x, found[item][name]):
                    raise Damaged(f"{item}/{name} does not read back as it was written")


def cause(error: Exception) -> str:
    """Return the cause of a failed save, in a few words.

    TensorStore puts the system's own words at the end of a long message.
    """
    causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO))
    return next((cause for cause in causes if cause in str(error)), first_line(error))


def _read(checkpoint: Path, shapes: Items) -> Items:
    """Load the arrays of `shapes` on this process alone.

    Without Orbax's barriers, at which the others would wait for one that has met damage.
    """
    context, process = ocp.Context(), current_group().index
    context.multiprocessing.primary_host = process
    context.multiprocessing.active_processes = {process}
    context.pytree.loading.partial_load = True
    try:
        with context:
            return ocp.load_checkpointables(checkpoint, shapes)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # For a cut or missing file, Orbax may raise a bare Exception.
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise Damaged(f"it is unreadable: {first_line(error)}") from error


def _portions(items: Items) -> Iterator[Items]:
    some: Items = {}
    for item, arrays in items.items():
        for name, x in arrays.items():
            if some and shard_bytes([some, x]) > _READ_BACK_BYTES:
                yield some
                some = {}
            some.setdefault(item, {})[name] = x
    yield some


def _shape_of(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)


def _same_bits(a: jax.Array, b: jax.Array) -> bool:
    def bits(x: jax.Array) -> dict[Any, np.ndarray]:
        kind = f"u{x.dtype.itemsize}"
        return {shard.device: np.asarray(shard.data).view(kind) for shard in x.addressable_shards}

    others = bits(b)
    return all(np.array_equal(own, others[device]) for device, own in bits(a).items())


def _is_news(record: logging.LogRecord) -> bool:
    """Return whether a log record should be shown.

    Each of Orbax's threads logs a traceback for the one failure that the writer reports.
    """
    return "_SignalingThread.run() raised" not in str(record.msg)
