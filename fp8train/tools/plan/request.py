"""Reads `plan`'s overrides into the space to search. It needs no JAX, so errors come at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8train.config.compose import CONFIG_DIR, compose
from fp8train.errors import UsageError
from fp8train.runs.settings import load_config
from fp8train.tools.plan.space import MAX_DEVICES, Space
from fp8train.training.inputs import without_data

SEARCHED = ("mesh", "rules", "model.remat", "accumulate")
_PREFERRED_RULES = ("fsdp_tp", "fsdp", "dp")  # Where sets coincide, the first gives the name.


@dataclass(frozen=True)
class PlanRequest:
    """What `plan` was asked for."""

    space: Space
    devices: int
    arguments: list[str]  # for `train`, without the searched settings


def read_request(
    overrides: Sequence[str], devices: int | None = None, config_dir: str | None = None
) -> PlanRequest:
    """Read `plan`'s overrides. What they or their experiment set is held, unless it is `auto`."""
    freed = {_key(x) for x in overrides if _key(x) in SEARCHED and x.endswith("=auto")}
    overrides = [x for x in overrides if _key(x) not in freed]
    config = load_config(overrides, config_dir)
    config.hardware.check_plannable()
    typed, given = set(map(_key, overrides)), compose(overrides, config_dir)[1]
    held = (typed | given.experiment) - freed

    mesh = config.mesh_shape
    devices = devices or (mesh.size if mesh else 1)
    if devices > MAX_DEVICES:
        raise UsageError(
            f"{devices:,} devices are too many to plan for. Use at most {MAX_DEVICES:,}."
        )
    if mesh and mesh.size != devices and "mesh" in typed:
        raise UsageError(
            f"mesh={config.mesh} has {mesh.size} devices, but devices={devices}. Drop one."
        )

    if any(key.partition(".")[0] == "rules" for key in held):
        rules = {given.choices["rules"]: config.rules}
    else:
        folders = [CONFIG_DIR, *([Path(config_dir)] if config_dir else [])]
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
    return PlanRequest(space, devices, arguments)


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")
