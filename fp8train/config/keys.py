"""What a key declares about itself, in its field's annotation: `Annotated[bool, HARMLESS]`.

A key that declares nothing can change a run's result, must be the same on every host, and, in
`model`, must match the checkpoint. A section's marks hold for all of its keys.
"""

import dataclasses
import fnmatch
import functools
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from fp8train.errors import UsageError

HARMLESS = "It changes at most the rounding of a run's result."
BY_EFFECT = "Runs are compared by what it comes to, such as a file's content, not by its spelling."
PER_HOST = "It may differ between the hosts of a run."
NOT_IDENTITY = "It does not decide the logits, so a checkpoint need not match it."
ADJUSTABLE = "A new run may change it in its parent's model."
FITTED = "Under `auto` sizes, the data and the memory decide it, unless it is given."
SHARED = "Each source of a mixture takes it from `data`, unless it has its own."
OPTIONAL = "An override may set it even if the YAML file of its group lacks it."


@dataclass(frozen=True)
class HarmlessUnless:
    """The key is harmless unless `counts` holds of the config, which comes under dotted keys."""

    counts: Callable[[Mapping[str, Any]], Any]


@dataclass(frozen=True)
class Needs:
    """The key has no effect without another of its section."""

    key: str
    fix: str = "Set both."


@dataclass(frozen=True)
class OfMixers:
    """The key of `model` has no effect unless some layer has one of these mixers."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Formerly:
    """The key's default in earlier releases. A run that began with it keeps it."""

    default: Any


@functools.cache
def annotations(section: type) -> dict[str, Any]:
    """The type of each of a dataclass's fields, with its marks."""
    hints = typing.get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


def unmarked(hint: Any) -> Any:
    return hint.__origin__ if typing.get_origin(hint) is Annotated else hint


def keys_of(hint: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key at any depth of a section, with its type. * stands for any name."""
    if typing.get_origin(hint) is dict:
        prefix += "*."
    for part in typing.get_args(hint):
        yield from keys_of(part, prefix)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        for section in (hint, *getattr(hint, "variants", {}).values()):
            for name, own in annotations(section).items():
                yield prefix + name, own
                yield from keys_of(own, f"{prefix}{name}.")


def marked(section: type, mark: object) -> dict[str, Any]:
    """The dotted keys of `section` that have this mark, or one of this class, each with it."""
    return {
        key: own
        for key, hint in keys_of(section)
        for own in getattr(hint, "__metadata__", ())
        if mark in (own, type(own))
    }


def without(flat: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Settings under dotted keys, less those that are among `keys` or in such a section."""
    return {
        name: value
        for name, value in flat.items()
        if not any(fnmatch.fnmatchcase(f"{name}.", f"{key}.*") for key in keys)
    }


def selects(pattern: str, name: str) -> bool:
    """Whether `pattern` is the dotted `name`, its start, its end, or a glob of one of them."""
    return any(fnmatch.fnmatchcase(name, x) for x in (pattern, f"*.{pattern}", f"{pattern}.*"))


def check_needs(section: Any, name: str) -> None:
    """Refuse a key of the section `name` that is on without the one that it `Needs`."""
    for key, needs in marked(type(section), Needs).items():
        if getattr(section, key) and not getattr(section, needs.key):
            raise UsageError(f"{name}.{key} has no effect without {name}.{needs.key}. {needs.fix}")
