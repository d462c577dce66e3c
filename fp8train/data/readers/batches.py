"""Reads one file, of any kind, as batches of pieces. Each batch can be read by another worker."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fp8train.data.notes import Notes
from fp8train.data.readers import columnar_rows
from fp8train.data.readers.data_file import Reading, RowBatch, in_batches
from fp8train.data.readers.decoding import BinaryFile, read_lines, read_text
from fp8train.data.readers.hub_datasets import datasets_batches
from fp8train.data.readers.json_rows import json_batches
from fp8train.data.readers.piece import Piece
from fp8train.data.readers.records import NO_TEXT, RowReader
from fp8train.data.readers.table_rows import table_batches
from fp8train.data.readers.token_rows import megatron_batches

BINARY = "skipped # binary file(s)"
_JSON_LINES = re.compile(r'(\{"[^\n]*\}\n){2}|\{"(text|messages)":')

PieceBatch = Callable[[Notes], Iterable[Piece]]
"""Reads one batch, and notes what it skips. Call it before the next batch, or not at all."""


def read_batches(reading: Reading) -> Iterator[PieceBatch]:
    """Yield a file's batches. Their bounds depend on the file alone."""
    if reading.file.kind in ("text", "untold"):
        return _document(reading)
    if reading.file.kind == "megatron":
        return (functools.partial(_given, batch) for batch in megatron_batches(reading))
    reader = RowReader(reading, read_rows(dataclasses.replace(reading, notes=Notes())))
    return (functools.partial(reader.pieces, batch) for batch in row_batches(reading))


def read_rows(reading: Reading) -> Iterator[tuple[int, Any]]:
    """Yield each row of a file, with its line or number."""
    return itertools.chain.from_iterable(row_batches(reading))


def row_batches(reading: Reading) -> Iterator[RowBatch]:
    """Yield a file's numbered rows in batches, with the reader for its kind."""
    batches = {
        "json": json_batches,
        "table": table_batches,
        "lines": _line_batches,
        "parquet": columnar_rows.parquet_batches,
        "arrow": columnar_rows.arrow_batches,
        "datasets": datasets_batches,
    }[reading.file.kind](reading)
    return _sliced(batches, *reading.file.rows) if reading.file.rows else batches


def _sliced(batches: Iterator[RowBatch], start: int, stop: int) -> Iterator[RowBatch]:
    for rows in map(list, batches):
        if start < len(rows):
            yield rows[max(start, 0) : stop]
        start, stop = start - len(rows), stop - len(rows)
        if stop <= 0:
            return


def _line_batches(reading: Reading) -> Iterator[RowBatch]:
    lines = enumerate((line.removesuffix("\n") for line in read_lines(reading)), 1)
    return in_batches((row, len(row[1])) for row in lines)


def _document(reading: Reading) -> Iterator[PieceBatch]:
    name = reading.file.name
    try:
        for piece in text_pieces(read_text(reading)):
            if piece.first and reading.file.kind == "untold" and _JSON_LINES.match(piece.text):
                phrase = "read # file(s) of JSON as plain text (data.format=jsonl reads the rows)"
                reading.notes.add(phrase, name)
            if piece.text:
                yield functools.partial(_given, [piece])
            else:
                reading.notes.add(NO_TEXT, name)
    except BinaryFile:  # A picture among texts is no corpus. A binary "rows.jsonl" is refused.
        reading.notes.add(BINARY, name)


def _given(pieces: Iterable[Piece], notes: Notes) -> Iterable[Piece]:
    return pieces


_SEARCH_CHARS = 2**16
# No common tokenizer merges across a space between two letters. Scripts that use no spaces
# fall back on the start of a line.
_CUTS = [re.compile(r"(?s).*[^\W\d_](?= [^\W\d_])"), re.compile(r"(?s).*\S\n(?=\S)")]


def text_pieces(chunks: Iterator[str]) -> Iterator[Piece]:
    """Yield a document in pieces of about a chunk each. A blank one is one piece with no text."""
    pending, first = "", True
    for chunk in chunks:
        if len(pending) > _SEARCH_CHARS:
            found = (pattern.match(pending, len(pending) - _SEARCH_CHARS) for pattern in _CUTS)
            cut = next((match.end() for match in found if match), len(pending) - 1)
            yield Piece(pending[:cut], first, last=False)
            pending, first = pending[cut:], False
        pending += chunk
    yield Piece("" if first and pending.isspace() else pending, first)
