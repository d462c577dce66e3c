"""Shows how two configs differ."""

from collections.abc import Mapping
from typing import Any


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested mappings into one that has dotted keys."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = list(value) if isinstance(value, tuple) else value
    return flat


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """One line for each key whose value differs.

    A key that one side lacks, as an earlier release's files do, stands for a feature that is off.

    >>> changes({"model": {"width": 128, "heads": 4}}, {"model": {"width": 256, "heads": 4}})
    ['model.width: 128 -> 256']
    """
    before, after = flatten(old), flatten(new)

    def show(value: Any) -> str:
        return "null" if value is None else str(value)

    def differs(key: str) -> bool:
        if key in before and key in after:
            return before[key] != after[key]
        only = before.get(key, after.get(key))
        return not (only is None or only is False or only == [])

    return [
        f"{key}: {show(before.get(key))} -> {show(after.get(key))}"
        for key in before | after
        if differs(key)
    ]
