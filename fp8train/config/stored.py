"""Reads settings that an earlier release stored, so that a key it lacked is no change."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fp8train.config.model import MLPConfig, ModelConfig
from fp8train.config.parse import convert, parse
from fp8train.config.schema import Config
from fp8train.errors import UsageError


def config_today(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill today's defaults into a stored config. One that today's rules reject stays as it is."""
    try:
        return asdict(parse(Config, {"guard": {"action": "warn"}, **stored}))
    except UsageError:
        return dict(stored)


def identity_today(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill today's defaults into a checkpoint's `identity`."""
    try:
        model = convert(ModelConfig | MLPConfig, stored["model"], "model")
    except UsageError:
        return dict(stored)
    return {**stored, "model": model.identity()}
