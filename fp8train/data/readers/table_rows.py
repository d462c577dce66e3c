"""Streams the rows of CSV and its relatives. `csv` tells the separator, and we find the header."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fp8train.data.notes import Notes
from fp8train.data.readers.data_file import Reading, RowBatch, in_batches
from fp8train.data.readers.decoding import read_lines
from fp8train.data.readers.fields import TOKEN_FIELD, chat_fields, fold
from fp8train.data.readers.piece import MAX_RECORD_CHARS
from fp8train.data.readers.records import no_field
from fp8train.errors import UsageError

HEADER_WITHIN_LINES = 100
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # For one column, whose commas need no quotes.
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w-]*( [\w-]+){0,2}\s*")


class _Header(NamedTuple):
    """A line that may be the header, split at one separator."""

    line: int
    separator: str
    names: list[str]

    @property
    def all_names(self) -> bool:
        """Whether each cell could be a column's name."""
        return all(_COLUMN_NAME.fullmatch(name) for name in self.names if name)


def table_batches(reading: Reading) -> Iterator[RowBatch]:
    """Yield each row that is not blank, with the line on which it starts."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    path, aside = reading.file.name, dataclasses.replace(reading, notes=Notes())
    head = list(itertools.islice(read_lines(aside), HEADER_WITHIN_LINES))
    if not "".join(head).strip():
        return
    header = _find_header(reading, head)
    for number, line in enumerate(head[: header.line - 1], 1):
        if line.strip(f" \n{_SEPARATORS}") and not line.startswith("sep="):
            reading.notes.add("skipped # line(s) above a table's header", f"{path}, line {number}")

    def records(reading: Reading, quoting: Any) -> Iterator[tuple[int, list[str]]]:
        lines = itertools.islice(read_lines(reading), header.line, None)
        return _records(path, lines, header, quoting)

    unquoted = header.separator == "\t" and not _quotes_cells(records(aside, csv.QUOTE_MINIMAL))
    yield from in_batches(
        ((line, dict(zip(header.names, cells, strict=False))), sum(map(len, cells)))
        for line, cells in records(reading, csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL)
        if "".join(cells).strip() and cells != header.names  # Joined files repeat the header.
    )


def _quotes_cells(records: Iterator[tuple[int, list[str]]]) -> bool:
    """Whether the quotes in a tab-separated file enclose cells. Often they are just text.

    They are if they pair up, unless a pair would swallow lines that are whole rows themselves.
    """
    try:
        for _, cells in records:
            lines = "\t".join(cells).split("\n")
            rows = [line.split("\t") for line in lines]
            whole = len(rows) > 1 and len(cells) > 1 and {len(row) for row in rows} == {len(cells)}
            if whole and (len(cells) + len(rows) > 4 or all(row[0].isdigit() for row in rows)):
                return False
    except UsageError:
        return False
    return True


def _records(
    path: str, lines: Iterator[str], header: _Header, quoting: Any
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


def _find_header(reading: Reading, head: list[str]) -> _Header:
    """Find the first line that names what we read, or else a first row that is all names."""
    path, text_field, title = reading.file.name, reading.text_field, _title_lines(head)
    # `csv` may take a comma in a line's text for its separator, so each line tries all guesses.
    separators = dict.fromkeys([*map(_separator, head), _NO_SEPARATOR])
    splits = (
        _split(number, line, separator)
        for number, line in enumerate(head, 1)
        for separator in separators
        if line.strip()
    )
    lines = [line for line in splits if len(line.names) > 1 or line.separator == _NO_SEPARATOR]
    lines.sort(key=lambda line: (line.line, -len(line.names)))
    named = [line for line in lines if _names_a_field(line, reading)]
    lines = [line for line in lines if line.line > title or line in named]
    shapes = collections.Counter((line.separator, len(line.names)) for line in lines)
    usual = max(shapes, key=lambda x: (shapes[x] > len(head) / 4, x[1] > 1, shapes[x]))
    first, *body = (line for line in lines if (line.separator, len(line.names)) == usual)
    # A title may be "Text", and so may a label in a row of data.
    above = named and named[0].line < first.line and len(named[0].names) == 1
    is_data = named and any(len(cell.split()) > 2 for cell in named[0].names)
    below = is_data and named[0].line > first.line and first.all_names
    header = first if not named or below or (above and first in named[1:]) else named[0]
    if header in named:
        for wanted in set(reading.wanted):
            same = [name for name in header.names if fold(name) == wanted]
            if len(same) > len(set(same)):
                raise UsageError(
                    f'{path}, line {header.line}: two columns are named "{same[0]}". Rename one.'
                )
        return header
    # No column's name is also one of its values, as a label would be.
    others = (row.names for row in body if row.names != first.names)
    recurs = any(a and a == b for row in others for a, b in zip(first.names, row, strict=True))
    if first.all_names and not recurs:
        return first
    if text_field:
        raise no_field(path, text_field, first.names)
    raise UsageError(
        f"{path}, line {first.line}: this looks like data, not a header, so the text's column is "
        'unknown. Add a header that names it "text", or name it with data.text_field.'
    )


def _title_lines(head: list[str]) -> int:
    """Count the lines of a title, which an empty row sets off from the table."""
    filled = "".join("x" if line.strip(f" \n{_SEPARATORS}") else " " for line in head)
    found = re.match(r" *x{1,3} +(?=xx)", filled)
    return found.end() if found and '"' not in "".join(head[: found.end()]) else 0


def _names_a_field(line: _Header, reading: Reading) -> bool:
    names = set(map(fold, line.names))
    others = not reading.text_field and (chat_fields(names) or TOKEN_FIELD in names)
    return bool(others or names.intersection(reading.wanted))


def _separator(line: str) -> str:
    try:
        return csv.Sniffer().sniff(line[:1000], _SEPARATORS).delimiter
    except csv.Error:
        return _NO_SEPARATOR


def _split(number: int, line: str, separator: str) -> _Header:
    cells = next(csv.reader([line.rstrip("\n")], delimiter=separator))
    # After a space, csv keeps the quotes.
    return _Header(number, separator, [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells])
