"""Prepares a run's stored settings for comparison with today's."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fp8train.config.changes import flatten
from fp8train.config.keys import BY_EFFECT, HARMLESS, HarmlessUnless, marked, without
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


def deciding(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings whose values, as they are spelt, may decide a result. They get dotted keys."""
    flat = json.loads(json.dumps(flatten(settings)))
    idle = [key for key, mark in marked(Config, HarmlessUnless).items() if not mark.counts(flat)]
    return without(flat, [*marked(Config, HARMLESS), *marked(Config, BY_EFFECT), *idle])
