"""Builds frozen dataclasses from plain mappings, checking every key, type and range."""

import dataclasses
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from fp8train.config.keys import annotations, unmarked
from fp8train.errors import UsageError, suggest

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a number may take, and how to say so."""

    holds: Callable[[float], bool]
    phrase: str


def between(least: int, most: int) -> Range:
    return Range(lambda n: least <= n <= most, f"from {least} to {most:,}")


Count = Annotated[int, between(1, 2**31 - 1)]  # Counts meet int32 arrays on the device.
CountOrZero = Annotated[int, between(0, 2**31 - 1)]
Positive = Annotated[float, Range(lambda x: x > 0, "above 0")]
NonNegative = Annotated[float, Range(lambda x: x >= 0, "of 0 or more")]
Share = Annotated[float, Range(lambda x: 0 <= x < 1, "of 0 or more, and below 1")]

_KINDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


def parse(cls: type[T], values: Any, key: str = "") -> T:
    """Build the dataclass `cls` from `values`, which stand at `key` in the config."""
    prefix = f"{key}." if key else ""
    if isinstance(values, Mapping):
        cls = getattr(cls, "variants", {}).get(str(values.get("name")), cls)
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    if not isinstance(values, Mapping):
        raise UsageError(f"{key}={values} must be a section, with the keys {', '.join(fields)}.")
    for name in values.keys() - fields.keys():
        known = (prefix + field for field in fields)
        raise UsageError(
            f"{prefix}{name} is not a setting. {suggest(f'{prefix}{name}', known, most=4)}"
        )
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{prefix}{name} has no value. Pass {prefix}{name}=...")
    hints = annotations(cls)  # type: ignore[arg-type]
    return cls(**{name: convert(hints[name], v, prefix + name) for name, v in values.items()})


def check_fields(instance: Any) -> None:
    """Hold a dataclass that users build in Python to the same checks."""
    for name, hint in annotations(instance.__class__).items():
        convert(hint, getattr(instance, name), name)


def convert(hint: Any, value: Any, key: str) -> Any:
    """Return `value` as the type `hint`, or raise a `UsageError` that names `key`."""
    bounds = next((x for x in getattr(hint, "__metadata__", ()) if isinstance(x, Range)), None)
    hint = unmarked(hint)
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return parse(hint, value, key)
    if origin in (typing.Union, types.UnionType):
        if len(args) == 3 and typing.get_origin(args[1]) is dict:  # One, several by name, or none.
            return convert(args[1] if isinstance(value, Mapping) else args[0] | None, value, key)
        if type(None) in args:
            kind = next(arg for arg in args if arg is not type(None))
            return None if value is None else convert(kind, value, key)
        # Two sections, of which the second names its kind.
        return convert(args[isinstance(value, Mapping) and "kind" in value], value, key)
    if origin is Literal:
        if value is False and "off" in args:  # YAML reads a bare off as false.
            return "off"
        if value not in args:
            raise UsageError(f"{key}={value} is not known. {suggest(str(value), args)}")
        return value
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(convert(args[0], item, key) for item in items)
    if origin is dict:
        if not isinstance(value, Mapping):
            raise UsageError(f"{key}={value} must hold named entries. Pass {key}.NAME.KEY=...")
        return {str(name): convert(args[1], v, f"{key}.{name}") for name, v in value.items()}
    if hint not in _KINDS:
        raise UsageError(f"{key} is declared as {hint}, which a config cannot hold.")
    scalar = _scalar(hint, value)
    if scalar is None or (bounds and not bounds.holds(scalar)):
        wanted = f"{_KINDS[hint]} {bounds.phrase}" if bounds else _KINDS[hint]
        value = f'"{value}"' if isinstance(value, str) and value.isdigit() else value
        if isinstance(value, str) and hint is not str and value.replace(".", "", 1).isdecimal():
            wanted += ", with no quotes around it"
        raise UsageError(f"{key}={'null' if value is None else value} cannot work. Use {wanted}.")
    return scalar


def _scalar(kind: type, value: Any) -> Any:
    """`value` as a `kind` where nothing is lost (steps=1e4, run_dir=2025), or else None."""
    if kind is str:
        return str(value) if type(value) in (str, int) and value != "" else None
    if kind is bool:
        return value if isinstance(value, bool) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    if not abs(value) < 1e308 or (kind is int and value != math.floor(value)):
        return None
    return kind(value)
