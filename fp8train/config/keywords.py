"""Writes Python values in the grammar of Hydra's overrides."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from fp8train.config.compose import CONFIG_DIR
from fp8train.errors import UsageError

# Text that Hydra reads as itself: a name, or a size such as 4x2 or 8b, but no number or constant.
_WORD = re.compile(r"(?!(null|true|false|inf|nan)$)(\d+[a-df-z]|[a-z*/])[\w./*-]*", re.I | re.A)


def as_overrides(given: Sequence[str], keywords: Mapping[str, Any]) -> list[str]:
    """Join the overrides and the keyword arguments of a call. A dict sets keys of its section.

    >>> as_overrides(["seed=1"], {"optimizer": {"lr": 0.01}, "eval.prompt": "To be,"})
    ['seed=1', 'optimizer.lr=0.01', 'eval.prompt="To be,"']
    """
    for override in given:
        if not isinstance(override, str):
            raise UsageError(f'{override!r} is no override. Pass each as "KEY=VALUE", or by name.')
    settings: dict[str, Any] = {}
    for key, value in keywords.items():
        if isinstance(value, Mapping) and "." not in key and key != "mesh":
            settings |= {f"{key}.{name}": x for name, x in value.items()}
        elif not (value is None and (CONFIG_DIR / key).is_dir()):  # A group keeps its default.
            settings[key] = value
    return [*given, *(f"{key}={as_value(value, key)}" for key, value in settings.items())]


def as_value(value: Any, key: str) -> str:
    """Write `value` so that Hydra reads it back unchanged. `key` names it in an error."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and JAX's
    if value is None:
        return "null"
    if isinstance(value, int | float):
        return str(value).lower()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{as_value(x, key)}" for name, x in value.items()) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ",".join(as_value(x, key) for x in value) + "]"
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{key}={value!r} cannot work. Use text, numbers, lists or dicts.")
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))  # It would be an interpolation.
    return text if _WORD.fullmatch(text) else QuotedString(text, Quote.double).with_quotes()
