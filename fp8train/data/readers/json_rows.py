"""Streams the rows of JSON and JSON Lines, whichever a file turns out to hold.

`datasets` cannot do this: it rejects rows whose unrelated fields differ in type, and it does
not say on which line a record is broken.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from fp8train.data.readers import data_file
from fp8train.data.readers.data_file import Reading, RowBatch, in_batches
from fp8train.data.readers.decoding import read_text
from fp8train.data.readers.fields import TOKEN_FIELD, chat_fields, fold, is_list_of
from fp8train.data.readers.piece import MAX_RECORD_CHARS
from fp8train.errors import UsageError

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]*")
_SEAM = "}\n{"  # Valid JSON has it only between two records, since a string holds no line break.


def json_batches(reading: Reading) -> Iterator[RowBatch]:
    """Yield the rows of a JSON or JSON Lines file, each with the line on which it starts."""
    scanner = _Scanner(reading.file.name, read_text(reading))
    values = scanner.values()
    head = list(itertools.islice(values, 2))
    if len(head) == 1 and isinstance(document := head[0][0][1], dict):
        (line, _), size = head[0]
        rows = _unwrap(document, reading)
        yield from in_batches(((line, row), size // len(rows)) for row in rows)
        return
    yield from in_batches(head)
    yield from scanner.blocks()
    for batch in in_batches(values):
        yield batch
        yield from scanner.blocks()


def _unwrap(document: dict[str, Any], reading: Reading) -> list[Any]:
    """Return the rows of a file that is one object: columns, a wrapped list, or a single row."""
    for name, value in document.items():
        if fold(name) in reading.wanted:
            if reading.prompts and isinstance(value, list | dict) and len(document) > 1:
                return _conversations(document, (fold(name),))
            column = list(value.values()) if isinstance(value, dict) else value
            is_column = isinstance(column, list) and not any(isinstance(x, dict) for x in column)
            return column if is_column and not is_list_of(column, int) else [document]
    if chat := chat_fields(document):
        return _conversations(document, chat)
    ids = document.get(TOKEN_FIELD)
    if isinstance(ids, list) and ids and not is_list_of(ids, int):
        columns = {k: v for k, v in document.items() if isinstance(v, list) and len(v) == len(ids)}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    lists = [v for v in document.values() if is_list_of(v, dict)]
    return lists[0] if len(lists) == 1 else [document]


def _conversations(document: dict[str, Any], fields: tuple[str, ...]) -> list[Any]:
    """Return the rows of an object with chat `fields`: one row, a list of rows, or columns."""
    columns = {
        fold(name): list(x.values()) if isinstance(x, dict) else x for name, x in document.items()
    }
    own = columns[fields[0]]
    if is_list_of(own, dict) and chat_fields(own[0]):
        return own
    if is_list_of(own, str | list) and all(isinstance(columns[name], list) for name in fields):
        lists = {
            name: x
            for name, x in columns.items()
            if name in fields or (isinstance(x, list) and len(x) == len(own))
        }
        return [dict(zip(lists, x, strict=True)) for x in itertools.zip_longest(*lists.values())]
    return [document]


class _Scanner:
    """Decodes one value after another, and steps into arrays at the top level."""

    def __init__(self, path: str, chunks: Iterator[str], line: int = 1) -> None:
        self.path, self.chunks = path, chunks
        self.buffer, self.at, self.line = "", 0, line
        self.decoder = json.JSONDecoder()
        self.in_array, self.size = False, 0

    def values(self) -> Iterator[tuple[tuple[int, Any], int]]:
        """Yield each value with its line, and its size in characters."""
        while self._skip_to_next():
            if self.buffer[self.at] == ("]" if self.in_array else "["):
                self.in_array = not self.in_array
                self.at += 1
            else:
                yield (self.line, self._decode()), self.size
        if self.in_array:
            raise self._broken("the array is never closed, so the file seems cut short")

    def blocks(self) -> Iterator[RowBatch]:
        """Cut off batches that are not yet parsed, for as long as the records are objects.

        A worker can then pass over another's batch at the speed of reading.
        """
        while not self.in_array:
            while len(self.buffer) - self.at < data_file.BATCH_CHARS and self._read_more():
                pass
            if (seam := self.buffer.rfind(_SEAM, self.at)) < 0:
                return
            own = _Scanner(self.path, iter([self.buffer[self.at : seam + 1]]), self.line)
            yield (row for row, _ in own.values())
            self._advance(seam + 1)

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
            self.size = end - self.at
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
