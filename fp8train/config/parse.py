"""Builds frozen dataclasses from plain mappings, checking every key, type and range."""

import dataclasses
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from fp8train.errors import UsageError, suggest

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that a number may take, and how to say so."""

    holds: Callable[[float], bool]
    phrase: str


# Counts meet int32 arrays on the device.
Count = Annotated[int, Range(lambda n: 1 <= n < 2**31, "from 1 to 2,147,483,647")]
CountOrZero = Annotated[int, Range(lambda n: 0 <= n < 2**31, "from 0 to 2,147,483,647")]
Positive = Annotated[float, Range(lambda x: x > 0, "above 0")]
NonNegative = Annotated[float, Range(lambda x: x >= 0, "of 0 or more")]
Share = Annotated[float, Range(lambda x: 0 <= x < 1, "of 0 or more, and below 1")]

_KINDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


def parse(cls: type[T], values: Any, key: str = "") -> T:
    """An instance of the dataclass `cls`. `key` is where `values` stands in the config."""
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
    hints = typing.get_type_hints(cls, include_extras=True)
    return cls(**{name: convert(hints[name], v, prefix + name) for name, v in values.items()})


def check_fields(instance: Any) -> None:
    """Hold a dataclass that users build in Python to the same checks."""
    hints = typing.get_type_hints(type(instance), include_extras=True)
    for field in dataclasses.fields(instance):
        convert(hints[field.name], getattr(instance, field.name), field.name)


def convert(hint: Any, value: Any, key: str) -> Any:
    """`value` as the type `hint`, or a `UsageError` that names `key`."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return parse(hint, value, key)
    if origin in (typing.Union, types.UnionType):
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
    kind, bounds = args if origin is Annotated else (hint, None)
    if kind not in _KINDS:
        raise UsageError(f"{key} is declared as {hint}, which a config cannot hold.")
    scalar = _scalar(kind, value)
    if scalar is None or (bounds and not bounds.holds(scalar)):
        wanted = f"{_KINDS[kind]} {bounds.phrase}" if bounds else _KINDS[kind]
        value = f'"{value}"' if isinstance(value, str) and value.isdigit() else value
        if isinstance(value, str) and kind is not str and value.replace(".", "", 1).isdecimal():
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
