"""Reads some of a checkpoint's arrays by name, for a caller that builds no training state."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax

from fp8train.models.stored import Part
from fp8train.parallel.layout import Layout
from fp8train.runs.checkpoint.files import check_files, load_items
from fp8train.runs.checkpoint.items import Items, Survey
from fp8train.runs.checkpoint.manifest import Manifest


def read_arrays(
    checkpoint: Path,
    manifest: Manifest,
    wanted: Mapping[str, Collection[str]],
    parts: Mapping[str, Part],
    layout: Layout,
) -> Items:
    """The `wanted` arrays of each item, sharded as `parts` say. Raises `Damaged`."""

    def shape(name: str, record: dict[str, Any]) -> Any:
        sharding = layout.sharding(parts[name].axes if name in parts else (), record["shape"])
        return jax.ShapeDtypeStruct(record["shape"], record["dtype"], sharding=sharding)

    shapes = {
        item: {name: shape(name, manifest.arrays[item][name]) for name in names}
        for item, names in wanted.items()
    }
    check_files(checkpoint)
    return load_items(checkpoint, manifest, Survey(layout), shapes)
