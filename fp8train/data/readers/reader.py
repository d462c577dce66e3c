"""Reads one source, of any kind, as a stream of pieces."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8train.config.schema import DataSource
from fp8train.data.readers import datasets_rows, plain_text
from fp8train.data.readers.decoding import BinaryFile, read_text
from fp8train.data.readers.json_rows import json_rows
from fp8train.data.readers.locate import find_files, is_hub_name, kind_of
from fp8train.data.readers.piece import Piece
from fp8train.data.readers.records import texts
from fp8train.data.readers.table_rows import table_rows
from fp8train.errors import UsageError

log = logging.getLogger(__name__)


class Reader:
    """Reads one data source, local or on the Hub, as a stream of `Piece`s."""

    def __init__(self, source: DataSource) -> None:
        self.source = source
        self.label = source.path or "Python's standard library"
        on_hub = source.path is not None and is_hub_name(source.path)
        self.files = [] if on_hub else find_files(source.path)
        for key in ("subset", "split", "revision"):
            if self.files and getattr(source, key):
                raise UsageError(
                    f"{key}={getattr(source, key)} chooses within a Hub data set, but "
                    f"{self.label} is local. Drop it, and name the files in the path."
                )
        if source.text_field and {kind_of(file) for file in self.files} == {"text"}:
            log.warning(f"text_field has no effect on {self.label}, which is plain text.")

    def fingerprint(self) -> dict[str, Any]:
        """Return what must stay the same for this source's cache to be valid. Reads no file."""
        source = self.source
        stats = ((file.resolve(), file.stat()) for file in self.files)
        files = [[str(file), stat.st_size, stat.st_mtime_ns] for file, stat in stats]
        hub = [source.path, source.subset, source.split, source.revision]
        return {"from": files or hub, "text_field": source.text_field, "encoding": source.encoding}

    def pieces(self) -> Iterator[Piece]:
        if not self.files:
            rows = datasets_rows.hub_rows(self.source)
            yield from texts(rows, self.label, self.source.text_field, unit="row")
        binary = []
        for file in self.files:
            try:
                yield from self._read(file)
            except BinaryFile:
                binary.append(file)
                # A picture among texts is no corpus; a binary "rows.jsonl" is a damaged one.
                if kind_of(file) != "text" or len(binary) == len(self.files):
                    raise
        if binary:
            log.warning(f"{self.label}: skipped {len(binary)} binary files, such as {binary[0]}.")

    def _read(self, file: Path) -> Iterator[Piece]:
        kind, field = kind_of(file), self.source.text_field

        def read() -> Iterator[str]:
            return read_text(file, self.source.encoding)

        if kind == "text":
            return plain_text.pieces(read())
        if kind == "json":
            return texts(json_rows(file, read(), field), str(file), field)
        if kind == "table":
            return texts(table_rows(file, read, field), str(file), field)
        return texts(datasets_rows.columnar_rows(file, kind), str(file), field, unit="row")
