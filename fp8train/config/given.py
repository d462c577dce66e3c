"""Reads the user's overrides and YAML: which keys they give, and what Hydra would misread."""

import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from fp8train.config.changes import flatten
from fp8train.config.overrides import LENGTHS
from fp8train.errors import UsageError

_GROUPS = ("model", "precision", "rules", "data", "optimizer", "objective", "hardware")


@dataclass
class Given:
    """Dotted keys and group names, by who wrote them. `key in given` leaves out the presets'."""

    own: set[str] = field(default_factory=set)  # in overrides, or in the user's own files
    experiment: set[str] = field(default_factory=set)  # in the experiment, whoever wrote it
    preset: set[str] = field(default_factory=set)  # in another model or recipe than the default
    choices: dict[str, Any] = field(default_factory=dict)  # the name of each group's file

    def __contains__(self, key: str) -> bool:
        return key in self.own or key in self.experiment


def read_given(overrides: Sequence[str], launch: Any, shipped: Path) -> Given:
    """Read the overrides, and the files that Hydra chose for them. `launch` is its own config."""
    given = Given(choices=dict(launch.runtime.choices))
    for override in OverridesParser.create().parse_overrides(list(overrides)):
        given.own |= _with_sections(flatten({override.key_or_group: override.value()}))
    folders = [Path(x.path) for x in launch.runtime.config_sources if x.schema == "file"]
    for group, name in [("", launch.job.config_name), *given.choices.items()]:
        chosen = _find_file(group, str(name), folders)
        if not chosen or _holds_defaults(chosen, shipped):
            continue
        for path, values in _with_includes(group, chosen, folders, set()):
            is_global = re.match(r"\s*#\s*@package\s+_global_", path.read_text("utf-8"))
            prefix = "" if is_global or group in ("", "experiment") else f"{group}."
            # In a file, null asks for the default. For a rule, it asks for no split.
            flat = flatten(values, prefix)
            keys = _with_sections(k for k in flat if flat[k] is not None or k.startswith("rules."))
            keys |= {str(key).rpartition("/")[2] for key, _ in _chosen_groups(values)}
            if group == "experiment":
                given.experiment |= keys
            if not path.is_relative_to(shipped):
                given.own |= keys
            elif group != "experiment" and not _holds_defaults(path, shipped):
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


def check_own_files(overrides: Sequence[str], config_dir: Path, shipped: Path) -> None:
    """Check the files in `config_dir` that `overrides` select. Those in `shipped` come first."""
    given = [override.lstrip("+").partition("=")[::2] for override in overrides]
    has_length = any(key in LENGTHS and value != "null" for key, value in given)
    for group, names in given:
        for name in names.split(",") if group in (*_GROUPS, "experiment") else ():
            path = _find_file(group, name, (shipped, config_dir))
            if not path or group != "experiment":
                continue
            files = list(_with_includes(group, path, (shipped, config_dir), set()))
            for file, values in files:
                _check_experiment(file, values, needs_header=file == path)
            if not has_length:  # One on the command line outranks them all.
                _check_length(files)


def _find_file(group: str, name: str, folders: Sequence[Path]) -> Path | None:
    """Find the file that `name` stands for in a group. One that starts with / names its group."""
    stem = name.removesuffix(".yaml").removesuffix(".yml")
    stem = stem[1:] if stem.startswith("/") else Path(group, stem).as_posix()
    for suffix, folder in itertools.product((".yaml", ".yml"), folders):
        if (path := folder / f"{stem}{suffix}").is_file():
            if suffix == ".yml":
                command = shlex.join(["mv", str(path), str(path.with_suffix(".yaml"))])
                raise UsageError(f"Hydra reads only names that end in .yaml. Rename it: {command}")
            return path
    return None


def _with_includes(
    group: str, path: Path, folders: Sequence[Path], seen: set[Path]
) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """Yield the files that `path` builds on, and then itself, each with its content."""
    seen.add(path)
    try:
        values = yaml.safe_load(path.read_bytes().decode())
    except UnicodeError:
        raise UsageError(f"{path} is not in UTF-8. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        return
    for name in _defaults(values):
        base = _find_file(group, name, folders) if isinstance(name, str) else None
        if base and base not in seen:
            yield from _with_includes(group, base, folders, seen)
    yield path, values


def _chosen_groups(values: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """The entries of a file's `defaults` that choose in a group, such as `override /model: x`."""
    return [item for x in _defaults(values) if isinstance(x, dict) for item in x.items()]


def _defaults(values: dict[Any, Any]) -> list[Any]:
    return values["defaults"] if isinstance(values.get("defaults"), list) else []


def _check_experiment(path: Path, values: dict[Any, Any], *, needs_header: bool) -> None:
    lines = (line.strip() for line in path.read_bytes().decode().splitlines() if line.strip())
    header = itertools.takewhile(
        lambda line: line[0] == "#" and line[1:].lstrip()[:1] == "@", lines
    )
    if needs_header and values.keys() - {"defaults"} and "@package" not in "".join(header):
        raise UsageError(
            f"{path} must start with this line, above any --- or other comment, and with no "
            "byte-order mark:\n  # @package _global_"
        )
    for key, name in (*values.items(), *_chosen_groups(values)):
        group = str(key).removeprefix("override ").lstrip("/")
        is_name = isinstance(name, str) and not name.startswith("${")
        if group in _GROUPS and is_name and key != f"override /{group}":
            raise UsageError(
                f"{path} has `{key}: {name}`, but a file chooses its {group} in its list of "
                f"defaults. Write instead:\n  defaults:\n    - override /{group}: {name}"
            )
    for keys, value in _dotted(values, ()):
        for key in reversed(".".join(keys).split(".")):
            value = {key: value}
        nested = yaml.safe_dump(value, allow_unicode=True).rstrip().replace("\n", "\n  ")
        raise UsageError(
            f"{path} has the key {keys[-1]}, but in YAML a dot does not nest. Write instead:"
            f"\n  {nested}"
        )


def _dotted(values: Any, above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and the value of each key that holds a dot. A source's name may hold one."""
    if not isinstance(values, dict) or above == ("hydra",):
        return
    for key, value in values.items():
        if "." in str(key) and above != ("data", "sources"):
            yield (*above, str(key)), value
        yield from _dotted(value, (*above, str(key)))


def _check_length(files: list[tuple[Path, dict[Any, Any]]]) -> None:
    """Refuse a `steps` that `epochs` or `tokens`, in that file or one before it, would outrank."""
    lengths = {key: (at, x[key]) for at, (_, x) in enumerate(files) for key in LENGTHS if key in x}
    given = {key: at for key, (at, value) in lengths.items() if value is not None}
    for key in LENGTHS[1:]:
        if key in given and given.get("steps", -1) >= given[key]:
            raise UsageError(
                f"steps and {key} both set the run's length, in {files[given['steps']][0]}. Drop "
                f"steps, or write there:\n  {key}: null"
            )
