"""Finds the keys that the user gave, in overrides and in YAML. All others are defaults."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from fp8train.config.changes import flatten
from fp8train.config.own_files import chosen_groups, find_file, with_includes


@dataclass
class Given:
    """Dotted keys and group names, by who wrote them. `key in given` leaves out the presets'."""

    own: set[str] = field(default_factory=set)  # in overrides, or in the user's own files
    experiment: set[str] = field(default_factory=set)  # in an experiment that ships
    preset: set[str] = field(default_factory=set)  # in another model or recipe than the default

    def __contains__(self, key: str) -> bool:
        return key in self.own or key in self.experiment


def read_given(overrides: Sequence[str], launch: Any, shipped: Path) -> Given:
    """Read the overrides, and the files that Hydra chose for them. `launch` is its own config."""
    given = Given()
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        given.own |= _with_sections(flatten({override.key_or_group: override.value()}))
    folders = [Path(x.path) for x in launch.runtime.config_sources if x.schema == "file"]
    for group, name in [("", launch.job.config_name), *launch.runtime.choices.items()]:
        chosen = find_file(group, str(name), folders)
        if not chosen or _holds_defaults(chosen, shipped):
            continue
        for path, values in with_includes(group, chosen, folders, set()):
            is_global = re.match(r"\s*#\s*@package\s+_global_", path.read_text("utf-8"))
            prefix = "" if is_global or group in ("", "experiment") else f"{group}."
            # In a file, null asks for the default.
            keys = _with_sections(k for k, x in flatten(values, prefix).items() if x is not None)
            keys |= {str(key).rpartition("/")[2] for key, _ in chosen_groups(values)}
            if not path.is_relative_to(shipped):
                given.own |= keys
            elif group == "experiment":
                given.experiment |= keys
            elif not _holds_defaults(path, shipped):
                given.preset |= keys
    return given


def _holds_defaults(path: Path, shipped: Path) -> bool:
    """Whether it is a file that ships, and is no experiment, nor a preset model or recipe."""
    speaks = path.parent.name in ("experiment", "model", "precision")
    speaks &= path.stem not in ("tiny", "fp8")
    return path.is_relative_to(shipped) and not speaks


def _with_sections(keys: Iterable[str]) -> set[str]:
    """Add the key above each that lies deeper, such as `model.rope_scaling` for its `factor`."""
    return {name for key in keys for name in (key, ".".join(key.split(".")[:2]))}
