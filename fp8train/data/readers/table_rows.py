"""Streams the rows of CSV and its relatives, finding the separator and the header itself."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fp8train.data.readers.fields import chat_fields, fold, wanted_names
from fp8train.data.readers.piece import MAX_RECORD_CHARS
from fp8train.data.readers.records import no_field
from fp8train.errors import UsageError

HEADER_WITHIN_LINES = 100
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # For one column, whose commas need no quotes.
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w-]*( [\w-]+){0,2}\s*")


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def table_rows(
    path: Path, read: Callable[[], Iterator[str]], text_field: str | None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row that is not blank, with the line on which it starts.

    `read` gives the file's text, from its start at each call.
    """
    csv.field_size_limit(MAX_RECORD_CHARS)
    head = list(itertools.islice(_lines(read()), HEADER_WITHIN_LINES))
    if not "".join(head).strip():
        return
    header = _find_header(path, head, text_field)

    def records(quoting: Any) -> Iterator[tuple[int, list[str]]]:
        return _records(path, itertools.islice(_lines(read()), header.line, None), header, quoting)

    quoting: Any = csv.QUOTE_MINIMAL
    if header.separator == "\t":  # Tab-separated files often quote nothing: quotes are then text.
        try:
            collections.deque(records(quoting), maxlen=0)
        except UsageError:
            quoting = csv.QUOTE_NONE
    for line, cells in records(quoting):
        if "".join(cells).strip() and cells != header.names:  # Joined files repeat the header.
            yield line, dict(zip(header.names, cells, strict=False))


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    pending: list[str] = []
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        for line in whole:
            yield "".join([*pending, line, "\n"])
            pending = []
        pending.append(rest)
    if last := "".join(pending):
        yield last


def _records(
    path: Path, lines: Iterator[str], header: _Header, quoting: Any
) -> Iterator[tuple[int, list[str]]]:
    # A space after each separator in the header is the file's style, and no part of its text.
    spaced = len(header.names) > 1 and all(name[:1] == " " for name in header.names[1:])
    reader = csv.reader(
        lines, delimiter=header.separator, quoting=quoting, skipinitialspace=spaced, strict=True
    )
    line = header.line + 1
    try:
        for cells in reader:
            if "".join(cells[len(header.names) :]).strip():
                raise csv.Error(f"{len(cells)} cells under a header of {len(header.names)}")
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: this row is broken ({error}). Put quotes around a cell that "
            "holds the separator or a line break, and double the quotes inside it."
        ) from None


def _find_header(path: Path, head: list[str], text_field: str | None) -> _Header:
    """Find a table's header and its separator.

    The header is the first line that names the text or a conversation, or else the first that is
    all names.
    """
    splits = [
        _Header(number, separator, _split(line, separator))
        for number, line in enumerate(head, 1)
        if line.strip()
        for separator in (_NO_SEPARATOR, *_SEPARATORS)
    ]
    splits = [s for s in splits if len(s.names) > 1 or s.separator == _NO_SEPARATOR]
    splits.sort(key=lambda split: (split.line, -len(split.names)))
    for wanted in wanted_names(text_field):
        for split in splits:
            matches = [name for name in split.names if fold(name) == wanted]
            if len(matches) > len(set(matches)):
                raise UsageError(
                    f'{path}, line {split.line}: two columns are named "{matches[0]}". Rename one.'
                )
            if matches:
                return split
    for split in splits:
        if not text_field and chat_fields(split.names):
            return split
    widths = collections.Counter((split.separator, len(split.names)) for split in splits)
    usual = max(
        widths, key=lambda shape: (widths[shape] > len(head) / 4, shape[1] > 1, widths[shape])
    )
    first = next(split for split in splits if (split.separator, len(split.names)) == usual)
    if all(_COLUMN_NAME.fullmatch(name) for name in first.names if name):
        return first
    if text_field:
        raise no_field(str(path), text_field, first.names)
    raise UsageError(
        f"{path}, line {first.line}: this looks like data, not a header, so the text's column is "
        'unknown. Add a header that names it "text", or name it with data.text_field.'
    )


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.rstrip("\n")], delimiter=separator))
    # After a space, csv keeps the quotes.
    return [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells]
