"""Loads a state from a run's own checkpoint, or from another run's."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.config.stored import identity_today
from fp8train.errors import Failure, UsageError, warn
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.placement import put
from fp8train.precision.recipe import Recipe, build_recipe
from fp8train.runs.checkpoint.assembly import Assembly, ReadItems
from fp8train.runs.checkpoint.files import check_files, load_items
from fp8train.runs.checkpoint.forms import Conversion, shapes_in_form
from fp8train.runs.checkpoint.items import Items, Survey
from fp8train.runs.checkpoint.manifest import (
    Damaged,
    Manifest,
    Progress,
    optimizer_tag,
    read_manifest,
    read_progress,
)
from fp8train.runs.checkpoint.store import agreed_checkpoints, set_aside
from fp8train.runs.folder import refuse_other_run
from fp8train.runs.state import Counters, StateSpec, TrainState


def resume(
    run: Path, spec: StateSpec, wanted: Manifest, check: Callable[[Progress], None]
) -> tuple[TrainState, Progress] | None:
    """Load the newest whole checkpoint of `run`, or return None if it has none at all.

    `check` may refuse one before its arrays are read.
    """
    damaged: dict[Path, str] = {}  # An exception would keep what was loaded so far on the devices.
    for path in reversed(agreed_checkpoints(run).values()):
        try:
            refuse_other_run(run, identity_today(read_manifest(path).identity), wanted.identity)
            check(read_progress(path))
            restored = load(path, spec)
        except Damaged as error:
            damaged[path] = str(error)
            continue
        if current_group().leads:
            for bad, cause in damaged.items():
                moved = set_aside(bad)
                warn(f"checkpoint {bad.name} is damaged: {cause}. Moved to {moved}.")
        return restored
    if damaged:
        causes = "".join(f"\n  {path.name}: {cause}" for path, cause in damaged.items())
        raise Failure(
            f"no checkpoint in {run} is whole. Restore one from a copy, or choose a new run_dir."
            f"{causes}"
        )
    return None


def load(path: Path, spec: StateSpec) -> tuple[TrainState, Progress]:
    """Load all of a checkpoint that suits `spec`. Raises `Damaged`."""
    manifest, progress, assembly = read_manifest(path), read_progress(path), Assembly(spec)
    read, items = _reader(path, manifest, spec, assembly.shapes)
    # A state suits only the optimizer that made it, and scales only their own recipe.
    if manifest.optimizer != optimizer_tag(name := spec.config.optimizer.name):
        items.discard("optimizer")
    if not same_recipe(manifest.precision, spec.recipe):
        items.discard("scales")
    if "optimizer" in manifest.arrays and "optimizer" not in items:
        warn(f"the state in {path} is another optimizer's, so {name} starts anew.")
    state = assembly(read, items | {"weights"})
    counts = np.array([progress.step, progress.skipped, progress.skipped_in_a_row], np.int32)
    counters = Counters(*put(list(counts), state.counters.step.sharding))
    return state._replace(counters=counters), progress


def load_weights(path: Path, spec: StateSpec) -> TrainState:
    """Create a new run's state around a checkpoint's weights. Raises `Damaged`."""
    assembly = Assembly(spec)
    return assembly(_reader(path, read_manifest(path), spec, assembly.shapes)[0], ["weights"])


def same_recipe(stored: Mapping[str, Any], recipe: Recipe) -> bool:
    """Return whether a stored `precision` section means `recipe`, however it is spelt."""
    try:
        return build_recipe(stored) == recipe
    except UsageError:
        return False


def _reader(
    path: Path, manifest: Manifest, spec: StateSpec, ours: Items
) -> tuple[ReadItems, set[str]]:
    """Return what reads a checkpoint's arrays in the shapes `ours`, and the items that it has."""
    check_files(path)
    read = functools.partial(load_items, path, manifest, Survey(spec.layout))
    if manifest.compact == spec.config.optimizer.compact:
        return read, _whole_items(manifest, ours)
    theirs = shapes_in_form(spec, compact=manifest.compact)
    return Conversion(read, theirs, ours), _whole_items(manifest, theirs) & ours.keys()


def _whole_items(manifest: Manifest, shapes: Items) -> set[str]:
    """Return the items of which the checkpoint has every array in `shapes`."""

    def has(item: str, name: str, like: Any) -> bool:
        record = manifest.arrays.get(item, {}).get(name)
        return record is not None and tuple(record["shape"]) == like.shape

    return {item for item, some in shapes.items() if all(has(item, *x) for x in some.items())}
