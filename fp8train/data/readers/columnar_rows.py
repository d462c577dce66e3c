"""Streams the rows of Parquet and Arrow files."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from fp8train.data.readers import data_file
from fp8train.data.readers.data_file import Reading, RowBatch
from fp8train.data.readers.decoding import open_bytes
from fp8train.errors import UsageError, first_line

_MOST_ROWS = 2**14  # in a batch. A size in a file's metadata counts repeated values once.


def parquet_batches(reading: Reading) -> Iterator[RowBatch]:
    """Yield numbered rows. A row group is decoded only when one of its batches is read."""
    import pyarrow.parquet

    with _seekable(reading) as stored:
        file, done = pyarrow.parquet.ParquetFile(stored, buffer_size=2**20, pre_buffer=False), 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            size = _rows_in_a_batch(group.num_rows, group.total_byte_size)
            pending = _group_batches(file, index, size, done)
            end = done + group.num_rows
            for start in range(done, end, size):
                done = min(start + size, end)
                reading.share = done / file.metadata.num_rows
                yield _rows_between(reading, pending, start, done)


def count_parquet_rows(reading: Reading) -> int:
    import pyarrow.parquet

    with _seekable(reading) as file:
        return pyarrow.parquet.read_metadata(file).num_rows


def arrow_batches(reading: Reading) -> Iterator[RowBatch]:
    """Yield the numbered rows of an Arrow stream, as `datasets` saves it, or of an Arrow file."""
    import pyarrow

    with _seekable(reading) as file:
        magic, _ = file.read(6), file.seek(0)
        if magic == b"ARROW1":
            whole = pyarrow.ipc.open_file(file)
            tables = map(whole.get_batch, range(whole.num_record_batches))
        else:
            tables = pyarrow.ipc.open_stream(file)
        done = 0
        for table in tables:
            size = _rows_in_a_batch(table.num_rows, table.nbytes)
            reading.share = min(file.tell() / reading.file.size, 1)
            for start in range(0, table.num_rows, size):
                yield _rows(table.slice(start, size), done + start)
            done += table.num_rows


def _rows_in_a_batch(rows: int, size: int) -> int:
    return max(min(rows * data_file.BATCH_CHARS // max(size, 1), _MOST_ROWS), 1)


def _group_batches(file: Any, group: int, size: int, start: int) -> Iterator[tuple[int, Any]]:
    """Yield the record batches of the row group at row `start`, each with its first row."""
    for table in file.iter_batches(size, row_groups=[group], use_threads=False):
        yield start, table
        start += table.num_rows


def _rows_between(
    reading: Reading, pending: Iterator[tuple[int, Any]], start: int, stop: int
) -> RowBatch:
    with _refusing(reading):
        for first, table in pending:
            if first >= start:
                yield from _rows(table, first)
            if first + table.num_rows >= stop:
                return


def _rows(table: Any, done: int) -> RowBatch:
    nested = [field.name for field in table.schema if "struct<" in str(field.type)]
    for number, row in enumerate(table.to_pylist(), done + 1):
        yield number, row | {name: _without_nulls(row[name]) for name in nested}


def _without_nulls(value: Any) -> Any:
    """Drop the keys that an object has only because another in its column has them."""
    if isinstance(value, dict):
        kept = (key for key, x in value.items() if x is not None or key == "content")
        return {key: _without_nulls(value[key]) for key in kept}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


@contextlib.contextmanager
def _seekable(reading: Reading) -> Iterator[Any]:
    """Open the file, or a decompressed copy of it, and explain the errors of `pyarrow`."""
    with open_bytes(reading) as (file, raw), contextlib.ExitStack() as stack:
        if file is not raw:
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, file)
            file.seek(0)
        with _refusing(reading):
            yield file


@contextlib.contextmanager
def _refusing(reading: Reading) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        if isinstance(error, UsageError) or getattr(error, "errno", None):
            raise
        raise UsageError(
            f"{reading.file.name} is not valid {reading.file.kind.title()}: {first_line(error)}. "
            "Write or fetch it again."
        ) from error
