"""Rewrites overrides as people type them into Hydra's stricter grammar."""

import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from fp8train.config.keys import OPTIONAL, keys_of, marked, unmarked
from fp8train.config.schema import Config
from fp8train.errors import UsageError

LENGTHS = ("steps", "epochs", "tokens")  # Either of the last two outranks steps.
_OF_ANY_RECIPE = ("precision.per_layer", "precision.bf16_reduction", "precision.fp8_head")
_TEXT_OR_NAMED_TEXTS = str | dict[str, str] | None


def normalize(arguments: Sequence[str], *, sweep: bool = False) -> list[str]:
    """Rewrite `arguments` for Hydra. Flags pass through; in a sweep, commas separate values."""
    keys = {
        key.lstrip("+")
        for key, _, value in (argument.partition("=") for argument in arguments)
        if value != "null"
    }
    lengths = [key for key in LENGTHS if key in keys]
    if len(lengths) > 1:
        raise UsageError(f"{lengths[0]} and {lengths[1]} both set the run's length. Pass only one.")
    # What the command line sets outranks its alternative in a YAML file.
    cleared = [f"++{key}=null" for key in LENGTHS[1:] if lengths and key not in lengths]
    if any(key.startswith("data.sources") for key in keys) and "data.path" not in keys:
        cleared.append("++data.path=null")
    # What is chosen by name may have keys that no YAML file has.
    free = tuple(
        key.partition(".")[0] + "."
        for key in keys & {"objective.name", "optimizer.name", "precision.recipe"}
    )
    types = [(key, unmarked(x)) for key, x in keys_of(Config)]
    by_name = [key for key, x in types if x == _TEXT_OR_NAMED_TEXTS]
    free += ("data.sources", *(f"{key}." for key in by_name), *_OF_ANY_RECIPE)
    free += tuple(marked(Config, OPTIONAL))
    # Hydra rejects `=`, `,`, `(` and accents in the user's own text, unless it is quoted.
    texts = [key for key, x in types if x in (str, str | None)]
    texts += [key + end for key in by_name for end in ("", ".*")]

    def rewrite(argument: str) -> str:
        key, equals, value = argument.partition("=")
        if not equals:
            return argument
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        mapping = _among(key, by_name) and re.fullmatch(r"\{.*:.*\}", value)
        if _among(key, texts) and not (quoted or mapping):
            several = sweep and not Path(value).expanduser().exists()
            value = ",".join(map(_quote, re.split(r",(?![^{]*\})", value) if several else [value]))
        return f"++{key}={value}" if key.startswith(free) else f"{key}={value}"

    return [*cleared, *map(rewrite, arguments)]


def _among(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(key.lstrip("+"), x) for x in patterns)


def _quote(value: str) -> str:
    return value if value == "null" else QuotedString(value, Quote.single).with_quotes()
