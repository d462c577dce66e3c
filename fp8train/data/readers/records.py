"""Finds the text, the conversation or the tokens in rows of named fields."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fp8train.data.chat import conversation
from fp8train.data.chat.messages import MEDIA, REASONING
from fp8train.data.notes import Notes
from fp8train.data.readers import token_rows
from fp8train.data.readers.data_file import Reading, RowBatch
from fp8train.data.readers.fields import (
    MESSAGE_FIELDS,
    PREFERENCE,
    QUESTIONS,
    TOKEN_FIELD,
    USUAL_FIELDS,
    chat_fields,
    clean,
    fold,
    is_blank,
    is_list_of,
    is_prose,
    parsed,
)
from fp8train.data.readers.piece import Piece
from fp8train.errors import UsageError, printable

NO_TEXT = "skipped # empty row(s) or file(s)"

_SAMPLE_ROWS = 1000
# Fields that would change what a row teaches. Any other counts only in a conversation, as prose.
_MEANINGFUL = {
    *(*MESSAGE_FIELDS, *USUAL_FIELDS, TOKEN_FIELD, "position_ids", "seq_lengths", "role"),
    *("system", "system_prompt", "tools", "functions", "documents", "context", "history"),
    *("prompt", "completion", "instruction", "input", "output", "response", "question", "answer"),
    *("chosen", "rejected", "weight", "solution", *REASONING, *MEDIA),
}
_EMBEDDED = set(MEDIA) - {"image_url"}  # A page's link to a picture leaves its text whole.
_BOOKKEEPING = {
    *("id", "source", "dataset", "category", "task", "topic", "domain", "language", "license"),
    *("model", "date", "timestamp", "created_at", "metadata", "meta"),
}


class RowReader:
    """Turns the rows of one file into pieces. Each row may be of any kind."""

    def __init__(self, reading: Reading, rows: RowBatch) -> None:
        """Look at the first `rows`, to choose a field of prose if none has a usual name."""
        self._origin, self._wanted = reading.file.name, reading.wanted
        self._unit = "line" if reading.file.kind in ("json", "table", "lines") else "row"
        self._text_field = reading.text_field
        self._chat = False  # whether the file's first usable row is a conversation
        sample = []
        for _, row in itertools.islice(rows, _SAMPLE_ROWS):
            if isinstance(row, Mapping) and row:
                named = {fold(name): value for name, value in row.items()}
                if named.keys() & set(self._wanted) and not self._text_field:
                    return
                self._chat = bool(self._chat_fields(named))
                if self._chat or (self._wanted[0] if self._text_field else TOKEN_FIELD) in named:
                    return
                sample.append(row)
        if not sample:
            return
        names = list(dict.fromkeys(name for row in sample for name in row))
        prose = [name for name in names if any(is_prose(row.get(name)) for row in sample)]
        # Beside other fields, a question is not all that its row is meant to teach.
        others = set(map(fold, names)) - _BOOKKEEPING - set(map(fold, prose))
        if self._text_field or len(prose) != 1 or (fold(prose[0]) in QUESTIONS and others):
            raise no_field(self._origin, self._text_field, names)
        self._wanted = (fold(prose[0]), *self._wanted)
        phrase = f'read # file(s) by the only field of prose, "{prose[0][:40]}"'
        reading.notes.add(phrase, self._origin)

    def pieces(self, rows: RowBatch, notes: Notes) -> Iterator[Piece]:
        """Yield what the rows hold. A row that holds nothing gets a note."""
        for number, row in rows:
            where = f"{self._origin}, {self._unit} {number}"
            try:
                found = self._read(row, where, notes)
            except RecursionError:
                raise UsageError(f"{where}: this row nests too deep. Repair it.") from None
            except ValueError as error:
                raise UsageError(f"{where}: {error}") from None
            if found is None:
                notes.add(NO_TEXT, where)
            yield from found or ()

    def _read(self, row: Any, where: str, notes: Notes) -> list[Piece] | None:
        if not isinstance(row, dict):
            if self._chat and row:
                raise ValueError(_NEITHER)
            return _text(row, self._wanted[0])
        folded, meaningful = _fold_names(tuple(row), self._wanted, self._text_field)
        named = {name: row[own] for name, own in folded.items()}
        used: Iterable[str]
        field = next((name for name in self._wanted if not is_blank(named.get(name))), None)
        if field and isinstance(named[field], str) and not self._text_field:
            found, used = _text(named[field], field), (field,)
        elif fields := self._chat_fields(named):
            return self._conversation(named, fields, where, notes)
        elif field or (not self._text_field and named.get(TOKEN_FIELD)):
            field = field or TOKEN_FIELD
            value, used = named[field], (field, *token_rows.FIELDS)
            if field == TOKEN_FIELD or (self._text_field and is_list_of(value, int)):
                found = token_rows.from_tokens(named, field, where)
            else:
                found = _text(value, field)
        elif self._chat and row and not named.keys() & set(self._wanted):
            raise ValueError(_NEITHER)
        else:
            found, used = None, ()
            if not named.keys() & set(self._wanted):
                meaningful = tuple(name for name, value in named.items() if is_prose(value))
        for name in meaningful:
            if name in _EMBEDDED and not self._text_field and not is_blank(parsed(named[name])):
                raise ValueError(
                    f'this row has "{name}", and only text can be learned. Remove the row, or '
                    "name the text with data.text_field to learn it alone."
                )
            if name not in used and not is_blank(named[name]):
                self._unused(name, where, notes)
        return found

    def _chat_fields(self, named: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the fields that hold a row's conversation, if it has one."""
        if self._text_field:
            value = named.get(field := self._wanted[0])
            value = parsed(value) if field in MESSAGE_FIELDS else value
            held = is_list_of(value, dict) or (is_list_of(value, str) and field in MESSAGE_FIELDS)
            return (field,) if held or (self._chat and named) else ()
        marks = {
            name for name in named.keys() & set(PREFERENCE) if conversation.is_verdict(named[name])
        }
        if marks and chat_fields(named.keys() - marks):  # They judge an answer, and are none.
            named = {name: value for name, value in named.items() if name not in marks}
        if named.keys() >= set(PREFERENCE) and not is_blank(named["rejected"]):
            return PREFERENCE  # With no "chosen", its other answers may be the rejected one.
        # In a table that has several kinds of row, each has the others' fields too, but empty.
        fields = chat_fields(name for name, value in named.items() if not is_blank(value))
        if not fields and not named.keys() & {TOKEN_FIELD, *USUAL_FIELDS}:
            fields = chat_fields(named)
        # A "conversation" that is one string is a transcript, and is read as text.
        if len(fields) == 1 and fields != ("messages",) and not self._chat:
            value = named[fields[0]]
            return fields if isinstance(value, list) or str(value).lstrip()[:1] == "[" else ()
        return fields

    def _conversation(
        self, named: dict[str, Any], fields: tuple[str, ...], where: str, notes: Notes
    ) -> list[Piece]:
        # It takes the fields that it uses out of `named`.
        if not (found := conversation.from_row(named, fields, where, notes)):
            return []
        repeats = [message.content for message in found.messages[:2]]
        for name, value in named.items():
            counts = name in _MEANINGFUL or is_prose(value)
            if counts and not (name in _BOOKKEEPING or is_blank(value) or value in repeats):
                self._unused(name, where, notes)
        return [found]

    def _unused(self, name: str, where: str, notes: Notes) -> None:
        readable = name in (*MESSAGE_FIELDS, TOKEN_FIELD) and not self._text_field
        hint = f" (data.text_field={name} reads it)" * readable
        hint += ' (to learn answers, give rows with "messages")' * (name == "role")
        notes.add(f'in # row(s), the field "{name[:40]}" is not used{hint}', where)


_NEITHER = (
    'this row has neither "messages" nor a "prompt" and a "completion", as others have. '
    "Repair or remove it."
)


def no_field(origin: str, text_field: str | None, names: Iterable[str]) -> UsageError:
    names = list(itertools.islice(names, 20))
    listed = ", ".join(f'"{printable(str(name)[:40])}"' for name in names)
    asks = not text_field and not set(QUESTIONS).isdisjoint(map(fold, names))
    return UsageError(
        f'{origin} has no field "{text_field or USUAL_FIELDS[0]}". Its fields are {listed}. '
        'Name the one that holds the text with data.text_field. Conversations need "messages", '
        'or "prompt" and "completion".' + " For prompts alone, use objective=grpo." * asks
    )


@functools.lru_cache(256)
def _fold_names(
    names: tuple[str, ...], wanted: tuple[str, ...], exact: str | None
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Map the folded forms of a row's names to the names, and list the meaningful ones."""
    folded = {fold(name): name for name in names}
    for field in wanted:
        if len(matches := [name for name in names if fold(name) == field]) > 1:
            if (own := exact or field) not in matches:
                raise ValueError(
                    f"{matches} could each be the text. Name one with data.text_field."
                )
            folded[field] = own
    return folded, tuple(name for name in folded if name in _MEANINGFUL)


def _text(value: Any, field: str) -> list[Piece] | None:
    if is_blank(value):
        return None
    if not isinstance(value, str):
        raise ValueError(
            f'"{field}" should be text, but its type is {type(value).__name__}. '
            "Repair the record, or name another field with data.text_field."
        )
    return [Piece(clean(value))]
