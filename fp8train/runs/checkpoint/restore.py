"""Loads a state from a run's own checkpoint, or from another run's."""

import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.config.stored import identity_today
from fp8train.errors import Failure, UsageError
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.placement import put
from fp8train.precision.recipe import build_recipe
from fp8train.runs.checkpoint.assembly import Assembly
from fp8train.runs.checkpoint.files import check_files, load_items
from fp8train.runs.checkpoint.items import Survey
from fp8train.runs.checkpoint.manifest import (
    Damaged,
    Manifest,
    Progress,
    read_manifest,
    read_progress,
)
from fp8train.runs.checkpoint.store import agreed_checkpoints, set_aside
from fp8train.runs.folder import refuse_other_run
from fp8train.runs.state import Counters, TrainState
from fp8train.training.step import Program

log = logging.getLogger(__name__)


def resume(
    run: Path, program: Program, wanted: Manifest, check: Callable[[Progress], None]
) -> tuple[TrainState, Progress] | None:
    """The newest whole checkpoint of `run`, or None if it has none at all.

    `check` may refuse one before its arrays are read.
    """
    damaged: dict[Path, str] = {}  # An exception would keep what was loaded so far on the devices.
    for path in reversed(agreed_checkpoints(run).values()):
        try:
            refuse_other_run(run, identity_today(read_manifest(path).identity), wanted.identity)
            check(read_progress(path))
            restored = load(path, program)
        except Damaged as error:
            damaged[path] = str(error)
            continue
        if current_group().leads:
            for bad, cause in damaged.items():
                moved = set_aside(bad)
                log.warning(f"checkpoint {bad.name} is damaged: {cause}. Moved to {moved}.")
        return restored
    if damaged:
        causes = "".join(f"\n  {path.name}: {cause}" for path, cause in damaged.items())
        raise Failure(
            f"no checkpoint in {run} is whole. Restore one from a copy, or choose a new run_dir."
            f"{causes}"
        )
    return None


def load(path: Path, program: Program) -> tuple[TrainState, Progress]:
    """All of a checkpoint that suits `program`. Raises `Damaged`."""
    manifest, progress, assembly = read_manifest(path), read_progress(path), Assembly(program)
    items = assembly.shapes.keys() & manifest.arrays.keys()
    # Scales suit only the recipe and the optimizer that they were made under.
    same_items = assembly.shapes.keys() == manifest.arrays.keys()
    if not (same_items and same_recipe(manifest.precision, program.config.precision)):
        items.discard("scales")
    state = assembly(_reader(path, manifest, program), items)
    counts = np.array([progress.step, progress.skipped, progress.skipped_in_a_row], np.int32)
    counters = Counters(*put(list(counts), state.counters.step.sharding))
    return state._replace(counters=counters), progress


def load_weights(path: Path, program: Program) -> TrainState:
    """A new run's state around a checkpoint's weights. Raises `Damaged`."""
    return Assembly(program)(_reader(path, read_manifest(path), program), ["weights"])


def same_recipe(stored: Mapping[str, Any], section: Mapping[str, Any]) -> bool:
    """Whether two `precision` sections mean the same, whichever defaults each spells out."""
    try:
        return build_recipe(stored) == build_recipe(section)
    except UsageError:
        return False


def _reader(path: Path, manifest: Manifest, program: Program) -> Any:
    check_files(path)
    return functools.partial(load_items, path, manifest, Survey(program.layout))
