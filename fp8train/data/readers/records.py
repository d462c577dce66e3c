"""Finds the text, or the conversation, in rows of named fields."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fp8train.data.chat import conversation
from fp8train.data.readers.fields import PAIR, USUAL_FIELDS, chat_fields, clean, fold, wanted_names
from fp8train.data.readers.piece import NO_TEXT, Piece
from fp8train.errors import UsageError

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 1000
_WORDS = re.compile(r"[^\W\d]\W*\s\W*[^\W\d]|[^\W\x00-\u024f]{4}")


def texts(
    rows: Iterable[tuple[int, Any]], origin: str, text_field: str | None, unit: str = "line"
) -> Iterator[Piece]:
    """Yield one piece for each numbered row, which is a mapping or bare text."""
    rows = iter(rows)
    sample = []
    wanted = wanted_names(text_field)
    for number, row in itertools.islice(rows, _SAMPLE_ROWS):
        sample.append((number, row))
        if isinstance(row, Mapping) and wanted[0] in map(fold, row):
            break
    mappings = [row for _, row in sample if isinstance(row, Mapping) and row]
    chat = _holds_conversations(mappings, origin, text_field)
    field = text_field or wanted[0]
    if mappings and not chat:
        field = _choose_field(mappings, origin, text_field)
    for number, row in itertools.chain(sample, rows):
        try:
            if chat:
                yield _conversation(row, text_field, f"{origin}, {unit} {number}")
            else:
                yield _piece(_lookup(row, field) if isinstance(row, Mapping) else row, field)
        except ValueError as error:
            raise UsageError(f"{origin}, {unit} {number}: {error}") from None


def _holds_conversations(rows: list[Mapping[str, Any]], origin: str, field: str | None) -> bool:
    """Whether the rows are to be read as conversations.

    A field of text comes first, unless `field` names the one with the messages.
    """
    if field:
        values = (value for row in rows for name, value in row.items() if fold(name) == fold(field))
        return any(_is_messages(value, field) for value in values)
    names = {fold(name) for row in rows for name in row}
    chat, text = chat_fields(names), names & set(USUAL_FIELDS)
    if text and (len(chat) == 1 or "role" in names):
        log.warning(
            f'{origin}: reading "{min(text)}" as plain text. To learn answers, give rows with '
            '"messages", and name that field with data.text_field if they have text too.'
        )
    return not text and any(_is_conversation(row) for row in rows)


def _is_messages(value: Any, field: str) -> bool:
    if isinstance(value, str):  # JSON in a table's cell
        return bool(chat_fields([field])) and value.lstrip().startswith("[")
    return isinstance(value, list) and any(isinstance(item, Mapping) for item in value)


def _is_conversation(row: Mapping[str, Any]) -> bool:
    """Whether a row holds a conversation.

    A "conversation" that is one string is a transcript, and is read as text.
    """
    fields = chat_fields(row)
    if fields in ((), PAIR, ("messages",)):
        return bool(fields)
    return any(_is_messages(value, name) for name, value in row.items() if fold(name) in fields)


def _conversation(row: Any, field: str | None, where: str) -> Piece:
    if not row:
        return NO_TEXT
    named = row if isinstance(row, Mapping) else {}
    # In a table that has both kinds of row, each has the other's fields too, but empty.
    fields = (field,) if field else chat_fields(n for n, x in named.items() if x not in (None, ""))
    fields = fields or chat_fields(named)
    if not fields:
        raise ValueError(
            'this row has neither "messages" nor a "prompt" and a "completion", as others have. '
            "Repair or remove it."
        )
    read: Any = conversation.from_pair if fields == PAIR else conversation.from_messages
    return Piece("", messages=read(*(_lookup(named, name) for name in fields)), where=where)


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
        'Name the one that holds the text with data.text_field. Conversations need "messages", '
        'or "prompt" and "completion".'
    )


def _is_prose(value: Any) -> bool:
    """Whether a value is words, rather than a label, an id or a number.

    Some scripts put no spaces between words.
    """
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
    return NO_TEXT if value.isspace() else Piece(clean(value))
