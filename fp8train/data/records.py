"""Finds the text in rows of named fields."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fp8train.data.piece import NO_TEXT, Piece
from fp8train.errors import UsageError

log = logging.getLogger(__name__)

USUAL_FIELDS = ("text", "content")
_SAMPLE_ROWS = 1000
_WORDS = re.compile(r"[^\W\d]\W*\s\W*[^\W\d]|[^\W\x00-\u024f]{4}")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def fold(name: object) -> str:
    """A field's name as it is matched: without regard to letter case or padding."""
    return str(name).replace("\ufeff", "").strip().casefold()


def wanted_names(text_field: str | None) -> tuple[str, ...]:
    return (fold(text_field),) if text_field else USUAL_FIELDS


def texts(
    rows: Iterable[tuple[int, Any]], origin: str, text_field: str | None, unit: str = "line"
) -> Iterator[Piece]:
    """One piece for each numbered row, which is a mapping or bare text."""
    rows = iter(rows)
    sample = []
    wanted = wanted_names(text_field)
    for number, row in itertools.islice(rows, _SAMPLE_ROWS):
        sample.append((number, row))
        if isinstance(row, Mapping) and wanted[0] in map(fold, row):
            break
    mappings = [row for _, row in sample if isinstance(row, Mapping) and row]
    field = _choose_field(mappings, origin, text_field) if mappings else text_field or wanted[0]
    for number, row in itertools.chain(sample, rows):
        try:
            yield _piece(_lookup(row, field) if isinstance(row, Mapping) else row, field)
        except ValueError as error:
            raise UsageError(f"{origin}, {unit} {number}: {error}") from None


def _choose_field(rows: list[Mapping[str, Any]], origin: str, text_field: str | None) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    for wanted in wanted_names(text_field):
        if wanted in map(fold, names):
            return text_field or wanted
    prose = [name for name in names if any(_is_prose(row.get(name)) for row in rows)]
    if text_field is None and len(prose) == 1:
        log.warning(f'{origin}: reading "{prose[0]}", its only field of prose.')
        return prose[0]
    raise no_field(origin, text_field, names)


def no_field(origin: str, text_field: str | None, names: Iterable[str]) -> UsageError:
    listed = ", ".join(f'"{name[:40]}"' for name in itertools.islice(names, 20))
    return UsageError(
        f'{origin} has no field "{text_field or USUAL_FIELDS[0]}". Its fields are {listed}. '
        "Name the one that holds the text with data.text_field."
    )


def _is_prose(value: Any) -> bool:
    """Words, as against a label, an id or a number. Some scripts put no spaces between them."""
    return isinstance(value, str) and _WORDS.search(value) is not None


def _lookup(row: Mapping[str, Any], field: str) -> Any:
    if field in row:
        return row[field]
    matches = [name for name in row if fold(name) == fold(field)]
    if len(matches) > 1:
        raise ValueError(f"{matches} could each be the text. Name one with data.text_field.")
    return row[matches[0]] if matches else None


def _piece(value: Any, field: str) -> Piece:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return NO_TEXT
    if not isinstance(value, str):
        raise ValueError(
            f'"{field}" should be text, but its type is {type(value).__name__}. '
            "Repair the record, or name another field with data.text_field."
        )
    if value.isspace():
        return NO_TEXT
    if "\r" in value:
        value = value.replace("\r\n", "\n").replace("\r", "\n")
    # JSON can spell half a surrogate pair, which no tokenizer can take.
    return Piece(value if value.isascii() else _SURROGATE.sub("\ufffd", value))
