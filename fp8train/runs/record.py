"""Holds a command against what its run folder has done, so that no result passes for another's."""

import contextlib
import json
from dataclasses import asdict
from typing import Any

from fp8train.config.changes import changes
from fp8train.config.schema import Config
from fp8train.data.dataset import Dataset
from fp8train.errors import Failure, UsageError
from fp8train.precision.recipe import build_recipe
from fp8train.runs.checkpoint.restore import same_recipe
from fp8train.runs.folder import RunFolder
from fp8train.runs.origin import fingerprint, origin_of

# These change at most the rounding of a result.
_HOW = ("mesh", "rules", "kernels", "unroll", "accumulate", "hardware", "compile_cache")
_AROUND: tuple[str, ...] = (
    "run_dir",
    "profile",
    "log",
    "checkpoint",
    "diagnostics",
    "timeout",
    "max_skipped_steps",
)
_AROUND += ("plugins", "trackers")
# These are compared by what they come to, and not by how they are spelt.
_BY_CONTENT = ("model", "data", "init_from", "branch_from", "steps", "epochs", "tokens")


def refuse_other_result(folder: RunFolder, config: Config, data: Dataset) -> None:
    """Refuse a finished run whose settings differ. `config` is resolved for the run's length."""
    if not (earlier := folder.earlier):
        return
    theirs, ours = _deciding(earlier), _deciding(asdict(config))
    if same_recipe(theirs["precision"], build_recipe(config.precision)):
        theirs["precision"] = ours["precision"]
    if held_out := folder.inputs().get("held_out"):
        theirs["held-out data"], ours["held-out data"] = held_out, data.held_out_identity()
    differences = changes(theirs, ours)
    if (origins := _other_origin(folder, config)) and not _same_weights(folder, config):
        differences += origins
    if differences:
        raise UsageError(
            f"{folder.path} has taken all its steps under other settings, so its results are not "
            "this command's. Restore them, choose a new run_dir, or raise steps to go on:\n  "
            + "\n  ".join(differences)
        )


def refuse_other_origin(folder: RunFolder, config: Config) -> None:
    """Refuse to resume a run that began from other weights. They may move, or be left out."""
    differences = origin_of(asdict(config)) and _other_origin(folder, config)
    if differences and _same_weights(folder, config) is False:
        raise UsageError(
            f"{folder.path} began from other weights, and would go on from its own checkpoint. "
            "Restore this setting, or choose a new run_dir:\n  " + "\n  ".join(differences)
        )


def _deciding(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that may decide a result: all that are not known to be harmless."""
    kept = {key: v for key, v in settings.items() if key not in (*_HOW, *_AROUND, *_BY_CONTENT)}
    kept["eval"] = {"max_tokens": settings.get("eval", {}).get("max_tokens")}
    kept["optimizer"] = {k: v for k, v in settings["optimizer"].items() if k != "offload"}
    kept["model.z_loss"] = settings["model"].get("z_loss", 0.0)
    for key in ("balance_loss", "balance_pooled"):
        kept[f"model.{key}"] = settings["model"].get(key)
    guard = settings.get("guard", {})  # Only one that recovers changes the training.
    kept["guard"] = guard if guard.get("action") == "recover" else {}
    return json.loads(json.dumps(kept))


def _other_origin(folder: RunFolder, config: Config) -> list[str]:
    if not folder.earlier:
        return []
    origins = origin_of(folder.earlier), origin_of(asdict(config))
    before, now = (origin and origin.place for origin in origins)
    return [] if before == now else changes(*(dict([x] if x else []) for x in origins))


def _same_weights(folder: RunFolder, config: Config) -> bool | None:
    """Whether the run began from the weights that `config` names. None if it cannot be told."""
    if recorded := folder.inputs().get("origin"):
        with contextlib.suppress(Failure):
            return fingerprint(config) == recorded
    return None
