"""The rules of `precision.per_layer`: which layers and sites take another recipe."""

import re
from dataclasses import dataclass
from typing import Any

from fp8train.config.compose import shipped
from fp8train.config.keys import selects
from fp8train.config.parse import parse
from fp8train.errors import UsageError, suggest

KEY = "precision.per_layer"
_EXAMPLE = f"'{KEY}=[{{layers:[0,-1],precision:bf16}}]'"


@dataclass(frozen=True)
class _Written:
    """A rule as the user writes it."""

    precision: Any
    layers: Any = None
    sites: tuple[str, ...] = ("*",)


@dataclass(frozen=True)
class Selection:
    """The layers and sites of one rule.

    Layers count from 0, or from the end if negative.
    """

    key: str
    spans: tuple[tuple[int, int], ...]  # each from its first layer to its last
    sites: tuple[str, ...]

    def match(self, sites: list[str], depth: int) -> list[tuple[str, int]]:
        """List each site and layer that it selects. A part that matches nothing is refused."""
        layers: list[int] = []
        for span in self.spans:
            first, last = (n + depth if n < 0 else n for n in span)
            if not 0 <= first <= last < depth:
                raise UsageError(
                    f"{self.key}.layers has {'-'.join(map(str, dict.fromkeys(span)))}, but the "
                    f"model's layers run from 0 to {depth - 1}. Use those, or -1 for the last."
                )
            layers += range(first, last + 1)
        found = []
        for pattern in self.sites:
            if not (own := [site for site in sites if selects(pattern, site)]):
                raise UsageError(
                    f"{self.key}.sites has {pattern}, which matches nothing. "
                    f"{suggest(pattern, sites)}"
                )
            found += own
        return [(site, layer) for site in found for layer in layers]


def read_rules(values: Any) -> list[tuple[Selection, dict[str, Any]]]:
    """Each rule's selection, and its recipe as a section like `precision`."""
    if not isinstance(values, list | tuple):
        raise UsageError(f"{KEY}={values} must be a list of rules, such as {_EXAMPLE}.")
    rules = []
    for index, value in enumerate(values):
        key = f"{KEY}[{index}]"
        rule = parse(_Written, value, key)
        layers = rule.layers if isinstance(rule.layers, list | tuple) else [rule.layers]
        if not layers or not rule.sites:
            raise UsageError(f"{key} has an empty list, so it matches nothing. Drop the rule.")
        spans = tuple(_span(entry, key) for entry in layers)
        rules.append((Selection(key, spans, rule.sites), _section(rule.precision, key)))
    return rules


def _span(entry: Any, key: str) -> tuple[int, int]:
    if entry is None:
        return 0, -1
    if match := re.fullmatch(r"(-?[0-9]{1,9})(?:-([0-9]{1,9}))?", str(entry)):
        return int(match[1]), int(match[2] or match[1])
    raise UsageError(f"{key}.layers has {entry}. Use a number, a range such as 2-5, or a list.")


def _section(precision: Any, key: str) -> dict[str, Any]:
    if isinstance(precision, dict):
        return precision
    known = shipped("precision")
    if str(precision) not in known:
        raise UsageError(
            f"{key}.precision={precision} is not known. {suggest(str(precision), known)}"
        )
    return known[precision]
