"""Where a run's first state comes from: its own checkpoint, another run's, or the seed."""

import itertools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.cluster.group import current_group
from fp8train.config.changes import changes
from fp8train.errors import Failure, UsageError
from fp8train.sharding.placement import put
from fp8train.training.checkpoint.items import Packer
from fp8train.training.checkpoint.manifest import (
    Damaged,
    Manifest,
    Progress,
    read_manifest,
    read_progress,
)
from fp8train.training.checkpoint.store import agreed_checkpoints, load_items
from fp8train.training.folder import refuse_other_run
from fp8train.training.state import Counters, TrainState

log = logging.getLogger(__name__)


def resume(
    run: Path, packer: Packer, wanted: Manifest, steps: int
) -> tuple[TrainState, Progress] | None:
    """The newest whole checkpoint of `run`, or None if it has none at all."""
    damaged: dict[Path, Damaged] = {}
    for step, path in reversed(agreed_checkpoints(run).items()):
        try:
            refuse_other_run(run, read_manifest(path).identity, wanted.identity)
            if step > steps:
                raise UsageError(
                    f"{run} is already at step {step}, past steps={steps}. Pass steps={step} or "
                    "more, or choose a new run_dir."
                )
            restored = load(path, packer, wanted)
        except Damaged as error:
            damaged[path] = error
            continue
        if current_group().leads:
            for bad, cause in damaged.items():
                moved = _set_aside(bad)
                log.warning(f"checkpoint {bad.name} is damaged: {cause}. Moved to {moved}.")
        return restored
    if damaged:
        causes = "".join(f"\n  {path.name}: {cause}" for path, cause in damaged.items())
        raise Failure(
            f"no checkpoint in {run} is whole. Restore one from a copy, or choose a new run_dir."
            f"{causes}"
        )
    return None


def load(path: Path, packer: Packer, wanted: Manifest) -> tuple[TrainState, Progress]:
    """One checkpoint of this run. Raises `Damaged`."""
    manifest, progress = read_manifest(path), read_progress(path)
    names = packer.shapes.keys() & manifest.arrays.keys()
    # Scales suit only the recipe and the optimizer that they were made under.
    if manifest.precision != wanted.precision or packer.shapes.keys() != manifest.arrays.keys():
        names.discard("scales")
    shapes = {name: packer.shapes[name] for name in names}
    state = packer.unpack(load_items(path, manifest, shapes, packer.survey))
    counts = np.array([progress.step, progress.skipped, progress.skipped_in_a_row], np.int32)
    counters = Counters(*put(list(counts), state.counters.step.sharding))
    return state._replace(counters=counters), progress


def start_from(init_from: str, packer: Packer, wanted: Manifest) -> TrainState:
    """A new run's state around the weights of RUN or RUN@STEP."""
    path = _locate(init_from)
    try:
        manifest = read_manifest(path)
        if differences := changes(_meaning(manifest), _meaning(wanted)):
            raise UsageError(
                f"init_from={init_from} holds another model. Pass its settings, on the left:\n  "
                + "\n  ".join(differences)
            )
        shapes = {"weights": packer.shapes["weights"]}
        return packer.unpack(load_items(path, manifest, shapes, packer.survey))
    except Damaged as error:
        raise UsageError(
            f"{path} is damaged: {error}. Choose another step with init_from=RUN@STEP."
        ) from error


def _meaning(manifest: Manifest) -> dict[str, Any]:
    """What gives weights their meaning. RoPE may change, as it does for longer contexts."""
    free = ("rope_theta", "rope_scaling", "context", "family")
    model = {key: v for key, v in manifest.identity["model"].items() if key not in free}
    return {"model": model, "data.tokenizer": manifest.identity["data"].get("tokenizer")}


def _locate(init_from: str) -> Path:
    run, step = Path(init_from).expanduser().absolute(), None
    name, at, number = run.name.rpartition("@")
    if at and number.isdecimal() and not run.exists():
        run, step = run.with_name(name) if name else run.parent, int(number)
    found = agreed_checkpoints(run)
    if not found:
        raise UsageError(
            f"init_from={init_from}: {run} is not a run folder with a checkpoint. "
            "Give RUN or RUN@STEP."
        )
    if step is not None and step not in found:
        raise UsageError(
            f"init_from={init_from}: that run has no checkpoint of step {step}. "
            f"Choose from: {', '.join(map(str, found))}."
        )
    return found[max(found) if step is None else step]


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
