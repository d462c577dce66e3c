"""Keeps the card's choice of kernels in the run's folder, so that a resume repeats it."""

from pathlib import Path
from typing import Any

from fp8train.config.schema import Config
from fp8train.parallel.cluster.group import current_group
from fp8train.runs.folder import RunFolder
from fp8train.runs.preflight import versions


def choice_record(config: Config, device: Any, fallbacks: frozenset[str]) -> dict[str, Any]:
    """What the folder's inputs hold of the choice."""
    return {"kernels": {"for": _conditions(config, device), "fallbacks": sorted(fallbacks)}}


def earlier_choice(config: Config, device: Any) -> frozenset[str] | None:
    """The kernels that gave way when the run last started, if under the same conditions."""

    def read() -> list[str] | None:
        run = Path(config.run_dir or "").expanduser()
        resumes = config.run_dir and (run / "checkpoints").is_dir()
        kept = RunFolder(run).inputs().get("kernels", {}) if resumes else {}
        return kept["fallbacks"] if kept.get("for") == _conditions(config, device) else None

    names = current_group().decide(read)
    return None if names is None else frozenset(names)


def _conditions(config: Config, device: Any) -> dict[str, Any]:
    return {"kernels": config.kernels, "card": device.device_kind, **versions()}
