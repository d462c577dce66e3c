"""Streams the rows of JSON and JSON Lines, whichever a file turns out to hold.

`datasets` cannot do this: it rejects rows whose unrelated fields differ in type, and it does
not say on which line a record is broken.
"""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8train.data.readers.fields import chat_fields, fold, wanted_names
from fp8train.data.readers.piece import MAX_RECORD_CHARS
from fp8train.errors import UsageError

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]*")


def json_rows(
    path: Path, chunks: Iterator[str], text_field: str | None
) -> Iterator[tuple[int, Any]]:
    """Yield each row of a JSON or JSON Lines file, with the line on which it starts."""
    values = _Scanner(path, chunks).values()
    head = list(itertools.islice(values, 2))
    if len(head) == 1 and isinstance(head[0][1], dict):
        line, document = head[0]
        yield from ((line, row) for row in _unwrap(document, text_field))
    else:
        yield from itertools.chain(head, values)


def _unwrap(document: dict[str, Any], text_field: str | None) -> list[Any]:
    """Return the rows of a file that is one object: columns, a wrapped list, or a single row."""
    for name, value in document.items():
        if fold(name) in wanted_names(text_field):
            column = list(value.values()) if isinstance(value, dict) else value
            is_column = isinstance(column, list) and not any(isinstance(x, dict) for x in column)
            return column if is_column else [document]
    if chat := chat_fields(document):
        return _conversations(document, chat)
    lists = [v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 else [document]


def _conversations(document: dict[str, Any], fields: tuple[str, ...]) -> list[Any]:
    """Return the rows of an object with chat `fields`: one row, a list of rows, or columns."""
    named = {fold(name): value for name, value in document.items()}
    columns: list[Any] = [
        list(x.values()) if isinstance(x, dict) else x for x in map(named.get, fields)
    ]
    first = columns[0][0] if isinstance(columns[0], list) and columns[0] else None
    if isinstance(first, dict) and chat_fields(first):
        return columns[0]
    if isinstance(first, str | list) and all(isinstance(column, list) for column in columns):
        return [dict(zip(fields, row, strict=True)) for row in itertools.zip_longest(*columns)]
    return [document]


class _Scanner:
    """Decodes one value after another, and steps into arrays at the top level."""

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self.path, self.chunks = path, chunks
        self.buffer, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder()

    def values(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while self._skip_to_next():
            if self.buffer[self.at] == ("]" if in_array else "["):
                in_array = not in_array
                self.at += 1
            else:
                yield self.line, self._decode()
        if in_array:
            raise self._broken("the array is never closed, so the file seems cut short")

    def _skip_to_next(self) -> bool:
        while True:
            self._advance(_BETWEEN_RECORDS.match(self.buffer, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.buffer):
                return True
            if not self._read_more():
                return False

    def _decode(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                if cut and self._read_more():
                    continue
                line = self.line + self.buffer.count("\n", self.at, error.pos)
                where = f" on line {line}" if line != self.line else ""
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                raise self._broken(f"this record is not valid JSON ({cause}{where})") from None
            except RecursionError:
                raise self._broken("this record nests deeper than 900 levels") from None
            except ValueError:
                raise self._broken("this record has a number of over 4,300 digits") from None
            self._advance(end)
            return value

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """Read more text into the buffer, and return whether there was any.

        At least double what is pending, so that a long record is decoded only a few times.
        """
        parts = [self.buffer[self.at :]]
        pending, added = len(parts[0]), 0
        if pending > MAX_RECORD_CHARS:
            raise self._broken(f"this record is over {MAX_RECORD_CHARS:,} characters long")
        for chunk in self.chunks:
            parts.append(chunk)
            added += len(chunk)
            if added > pending:
                break
        if added:
            self.buffer, self.at = "".join(parts), 0
        return added > 0

    def _broken(self, cause: str) -> UsageError:
        return UsageError(f"{self.path}, line {self.line}: {cause}. Repair or remove it.")
