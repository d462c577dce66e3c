"""Reads `plan`'s overrides into the space to search. It needs no JAX, so errors come at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fp8train.config.changes import flatten
from fp8train.config.compose import CONFIG_DIR, shipped
from fp8train.errors import UsageError
from fp8train.runs.settings import load_config
from fp8train.tools.plan.space import MAX_DEVICES, Space
from fp8train.training.inputs import without_data

SEARCHED = ("mesh", "rules", "model.remat", "accumulate")
_PREFERRED_RULES = ("fsdp_tp", "fsdp", "dp")  # Where sets coincide, the first gives the name.
_DEEPEST_INCLUDE = 16


@dataclass(frozen=True)
class PlanRequest:
    """What `plan` was asked for."""

    space: Space
    devices: int
    arguments: list[str]  # for `train`, without the searched settings
    recipes: dict[str, dict[str, Any]]  # the `precision` sections that ship


def read_request(
    overrides: Sequence[str], devices: int | None = None, config_dir: str | None = None
) -> PlanRequest:
    """Read `plan`'s overrides. What they or their experiment set is held, unless it is `auto`."""
    freed = {_key(x) for x in overrides if _key(x) in SEARCHED and x.endswith("=auto")}
    overrides = [x for x in overrides if _key(x) not in freed]
    config = load_config(overrides, config_dir)
    config.hardware.check_plannable()
    given = {_key(x): x.partition("=")[2] for x in overrides}
    folders = [CONFIG_DIR, *([Path(config_dir)] if config_dir else [])]
    settings = _experiment(given.get("experiment"), folders) | given
    held = settings.keys() - freed

    mesh = config.mesh_shape
    devices = devices or (mesh.size if mesh else 1)
    if devices > MAX_DEVICES:
        raise UsageError(
            f"{devices:,} devices are too many to plan for. Use at most {MAX_DEVICES:,}."
        )
    if mesh and mesh.size != devices and "mesh" in given:
        raise UsageError(
            f"mesh={config.mesh} has {mesh.size} devices, but devices={devices}. Drop one."
        )

    if any(key.partition(".")[0] == "rules" for key in held):
        rules = {settings.get("rules", _PREFERRED_RULES[0]): config.rules}
    else:
        found = sorted({x.stem for folder in folders for x in folder.glob("rules/[!.]*.yaml")})
        names = dict.fromkeys([*_PREFERRED_RULES, *found])
        rules = {name: load_config([f"rules='{name}'"], config_dir).rules for name in names}

    space = Space(
        without_data(config, devices),
        rules,
        mesh if mesh and mesh.size == devices and "mesh" not in freed else None,
        getattr(config.model, "remat", None) if "model.remat" in held else None,
        config.accumulate if "accumulate" in held else None,
    )
    space.require_candidates(devices)
    # Hydra takes its flags only before or after all the overrides.
    arguments = ["--config-dir", config_dir] if config_dir else []
    arguments += [x for x in overrides if _key(x) not in SEARCHED]
    return PlanRequest(space, devices, arguments, shipped("precision"))


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _experiment(name: str | None, folders: Sequence[Path], depth: int = 0) -> dict[str, Any]:
    """Return the settings and groups that an experiment's file, or one that it includes, sets."""
    file = f"experiment/{str(name).removesuffix('.yaml')}.yaml"
    path = next((folder / file for folder in folders if (folder / file).is_file()), None)
    values = yaml.safe_load(path.read_bytes()) if path and depth < _DEEPEST_INCLUDE else None
    if not isinstance(values, dict):
        return {}
    found: dict[str, Any] = {}
    for entry in values.pop("defaults", None) or ():
        if isinstance(entry, dict):  # such as "override /rules: dp"
            found |= {key.rpartition("/")[2]: choice for key, choice in entry.items()}
        else:
            found |= _experiment(str(entry).rpartition("/")[2], folders, depth + 1)
    return found | flatten(values)
