"""Composes the YAML files and the overrides with Hydra, and explains what it rejects."""

import contextlib
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from fp8train.config.changes import flatten
from fp8train.config.given import Given, check_own_files, read_given
from fp8train.config.overrides import normalize
from fp8train.errors import UsageError, first_line, suggest

# A wheel carries the configs inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
CONFIG_DIR = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
_HYDRA = threading.Lock()  # Its state is global.


def shipped(group: str) -> dict[str, Any]:
    """The content of each file that ships in a config group, by its name."""
    paths = sorted(CONFIG_DIR.glob(f"{group}/*.yaml"))
    return {path.stem: yaml.safe_load(path.read_bytes()) for path in paths}


def compose(overrides: Sequence[str], config_dir: str | None) -> tuple[DictConfig, Given]:
    """Have Hydra apply `overrides` to the defaults. `config_dir` adds a folder of YAML files."""
    check_config_dir(overrides, config_dir)
    overrides = normalize(overrides)
    if config_dir is not None:
        overrides.append(f"hydra.searchpath=[{f'file://{Path(config_dir).resolve()}'!r}]")
    with explain_hydra_errors():
        composed, launch = _compose(overrides)
        return composed, read_given(overrides, launch, CONFIG_DIR)


def check_config_dir(overrides: Sequence[str], config_dir: str | None) -> None:
    """Refuse a `--config-dir` that is no folder, or whose chosen files Hydra would misread."""
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise UsageError(f"--config-dir {config_dir} is not a folder. Check the path.")
        with explain_hydra_errors():
            check_own_files(overrides, Path(config_dir), CONFIG_DIR)


def _compose(overrides: Sequence[str]) -> tuple[DictConfig, DictConfig]:
    """Compose our config and Hydra's own. The caller may itself be a Hydra app."""
    with _HYDRA:
        callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
        try:
            with hydra.initialize_config_dir(str(CONFIG_DIR), version_base="1.3"):
                composed = hydra.compose("config", list(overrides), return_hydra_config=True)
        finally:
            GlobalHydra.instance().hydra = callers
    with open_dict(composed):
        return composed, composed.pop("hydra")


@contextlib.contextmanager
def explain_hydra_errors() -> Iterator[None]:
    """Turn whatever Hydra, OmegaConf or YAML reject into a `UsageError`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UsageError(_explain(error)) from error
    except ValueError as error:  # Hydra gives this one no class of its own, and names no group.
        if not (kind := re.fullmatch(r"Config group override must be .* Got (\w+)", str(error))):
            raise
        value = {"NoneType": "null", "bool": "true or false"}.get(kind[1], "a number")
        raise UsageError(
            f"a group such as model= or experiment= was given {value}, but takes the name of a "
            "YAML file. Write it like model=tiny, or drop it."
        ) from error


def _explain(error: Exception) -> str:
    if ours := re.match(r"UsageError raised while resolving interpolation: (.*)", str(error)):
        return ours[1]
    if isinstance(error, MissingMandatoryValue):
        return f"this config leaves {error.full_key} to you. Pass {error.full_key}=..."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} is not known. {suggest(name, error.options)}"
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read the override {error.override}. Write KEY=VALUE, with no spaces around "
            "the =, and with quotes around a value that holds special characters."
        )
    if isinstance(error, yaml.YAMLError):
        return f"a config file is not valid YAML: {' '.join(str(error).split())}"
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
        return f"{ambiguous[1]} gives several values. Pass one, or sweep with train --multirun."
    if unknown := re.search(r"Could not override '(.*?)'", str(error)):
        return _explain_unknown_key(unknown[1])
    return f"cannot compose the config: {first_line(error)}."


def _explain_unknown_key(key: str) -> str:
    defaults = OmegaConf.to_container(_compose([])[0])
    assert isinstance(defaults, dict)
    known = {*flatten(defaults), *map(str, defaults), "experiment"}
    section = key.partition(".")[0]
    if key in known:
        return f"{key} has no effect with the chosen {section}. Drop it, or change {section}."
    nested = sorted(name for name in known if name.endswith(f".{key}"))
    if nested:
        return f"{key} is not a setting. Did you mean {' or '.join(nested)}?"
    siblings = {name for name in known if name.startswith(f"{section}.")}
    return f"{key} is not a setting. {suggest(key, siblings or known, most=4)}"
