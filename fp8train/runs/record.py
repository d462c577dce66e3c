"""Compares a command with what its run folder has done, so that no result passes for another's."""

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fp8train.config.changes import changes
from fp8train.config.schema import Config
from fp8train.config.stored import deciding
from fp8train.data.dataset import Dataset
from fp8train.data.readers.data_file import key_of
from fp8train.errors import Failure, UsageError
from fp8train.files import read_object
from fp8train.parallel.cluster.group import current_group
from fp8train.precision.recipe import build_recipe
from fp8train.runs.base import Base
from fp8train.runs.checkpoint.restore import same_recipe
from fp8train.runs.checkpoint.store import Step, split_step
from fp8train.runs.folder import RunFolder
from fp8train.runs.journal import Journal
from fp8train.runs.origin import fingerprint, origin_of
from fp8train.runs.preflight import versions
from fp8train.runs.scores import INPUTS


def choice_record(config: Config, device: Any, fallbacks: frozenset[str]) -> dict[str, Any]:
    """The entry of inputs.json that says which kernels fell back, so that a resume repeats it."""
    return {"kernels": {"for": _conditions(config, device), "fallbacks": sorted(fallbacks)}}


def earlier_choice(config: Config, device: Any) -> frozenset[str] | None:
    """Read which kernels fell back when the run last started, if under the same conditions."""

    def read() -> list[str] | None:
        resumes = (run := config.run_path) and (run / "checkpoints").is_dir()
        kept = read_object(run / INPUTS).get("kernels", {}) if run and resumes else {}
        return kept["fallbacks"] if kept.get("for") == _conditions(config, device) else None

    names = current_group().decide(read)
    return None if names is None else frozenset(names)


def _conditions(config: Config, device: Any) -> dict[str, Any]:
    return {"kernels": config.kernels, "card": device.device_kind, **versions()}


def second_record(second: Base | None) -> dict[str, Any]:
    """The entry of inputs.json for an objective's frozen second model, once that has been read."""
    if not second:
        return {}
    return {
        "second": {
            "name": str(second),
            "tensors": key_of(sorted(second.record["checksums"].items())),
        }
    }


def refuse_other_second(folder: RunFolder, second: Base | None) -> None:
    """Refuse to go on beside a second model with other weights than before. It may move."""
    before = current_group().decide(folder.inputs).get("second")
    if second and before and before["tensors"] != second_record(second)["second"]["tensors"]:
        raise UsageError(
            f"{folder.path} has trained beside {before['name']}, and {second} does not have those "
            "weights. Name the original, or go on in a new run with branch_from."
        )


def refuse_other_result(folder: RunFolder, config: Config, data: Dataset) -> None:
    """Refuse a finished run whose settings differ. `config` is resolved for the run's length."""
    if not (earlier := folder.earlier):
        return
    settings = asdict(config)
    if same_recipe(earlier["precision"], build_recipe(config.precision)):
        settings["precision"] = earlier["precision"]
    theirs, ours = deciding(earlier), deciding(settings)
    if held_out := folder.inputs().get("held_out"):
        theirs["held-out data"], ours["held-out data"] = held_out, data.held_out_identity()
    differences = changes(theirs, ours) + _other_guard(
        folder, earlier.get("guard") or settings["guard"], settings["guard"]
    )
    same = _same_weights(folder, config)
    if not same and (origins := _other_origin(folder, config)):
        differences += origins
    elif same is False and (origin := origin_of(settings)):
        began = folder.inputs().get("parent")
        differences.append(
            f"{origin}: its weights are not those that the run began from"
            + (", which were those of {run}@{step}".format(**began) if began else "")
        )
    if differences:
        more = "eval.patience" if earlier.get("eval", {}).get("patience") else "steps"
        raise UsageError(
            f"{folder.path} has taken all its steps under other settings, so its results are not "
            f"this command's. Restore them, choose a new run_dir, or raise {more} to go on:\n  "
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


def _other_guard(folder: RunFolder, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """How the guard's settings differ, if it has changed the run, or now might."""
    journal = Journal(folder.path)
    if not (journal.rules() or now["action"] in ("auto", "recover")):
        return []
    if not journal.entries and (before["action"], now["action"]) == ("warn", "auto"):
        now = now | {"action": "warn"}  # It watched, and saw nothing.
    return changes({"guard": before}, {"guard": now})


def _other_origin(folder: RunFolder, config: Config) -> list[str]:
    """Show how the setting that names the first weights differs, however its path is spelt."""
    if not folder.earlier:  # A new run that recovers has only this command's setting.
        return []
    origins = origin_of(folder.earlier), origin_of(asdict(config))
    before, now = (x and (x.key, *_place(x.text)) for x in origins)
    return [] if before == now else changes(*(dict([x] if x else []) for x in origins))


def _place(text: str) -> tuple[Path, Step]:
    path, step = split_step(text)
    return path.resolve(), step


def _same_weights(folder: RunFolder, config: Config) -> bool | None:
    """Whether the run began from the weights that `config` names. None if it cannot be told."""
    inputs = folder.inputs()
    if recorded := inputs.get("tensors") or inputs.get("origin"):
        with contextlib.suppress(Failure):
            return fingerprint(config, whole="tensors" in inputs) == recorded
    return None
