"""Tells the settings that can change a run's result from those that declare that they cannot."""

import json
from collections.abc import Mapping
from typing import Any

from fp8train.config.changes import flatten
from fp8train.config.keys import BY_EFFECT, HARMLESS, HarmlessUnless, marked, without
from fp8train.config.schema import Config


def deciding(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings whose values, as they are spelt, may decide a result. They get dotted keys."""
    flat = json.loads(json.dumps(flatten(settings)))
    idle = [key for key, mark in marked(Config, HarmlessUnless).items() if not mark.counts(flat)]
    return without(flat, [*marked(Config, HARMLESS), *marked(Config, BY_EFFECT), *idle])
