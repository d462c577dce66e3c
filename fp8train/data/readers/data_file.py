"""Describes one local or remote file of a source, and one pass over it."""

import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fp8train.data.notes import Notes
from fp8train.data.readers.fields import QUESTIONS, USUAL_FIELDS, fold
from fp8train.data.readers.remote import RemoteFile

T = TypeVar("T")

BATCH_CHARS = 2**21
"""About how much of a file one batch holds. The token cache numbers its chunks by batch."""

RowBatch = Iterable[tuple[int, Any]]
"""Rows, each with its line or number. Where it can be, a batch is parsed only when it is read."""


@dataclass(frozen=True)
class DataFile:
    """A file, or a slice of its rows."""

    name: str  # as messages give it
    kind: str  # its reader: see `kind_of` and `row_batches`
    size: int
    version: list[Any]  # identifies its content without reading it
    url: str | None = None  # of a remote file
    rows: list[int] | None = None  # a slice's start and stop
    loader: dict[str, Any] | None = None  # for the kind "datasets": `load_dataset`'s arguments

    @classmethod
    def local(cls, path: Path, kind: str = "text") -> "DataFile":
        stat = path.stat()
        version = [str(path.resolve()), stat.st_size, stat.st_mtime_ns]
        if kind == "megatron" and (index := path.with_suffix(".idx")).is_file():
            version.append(index.stat().st_mtime_ns)
        return cls(str(path), kind, stat.st_size, version)

    @property
    def key(self) -> str:
        """The name under which the cache keeps this file's tokens."""
        return key_of(self.version, self.kind, self.rows, self.loader and self.loader["options"])


@dataclass
class Reading:
    """One pass over a file: its settings, what it has noticed, and how far it has come."""

    file: DataFile
    text_field: str | None = None
    encoding: str | None = None
    downloads: Path | None = None  # where the blocks of a remote file are kept
    notes: Notes = field(default_factory=Notes)
    share: float = 0.0  # of the file's bytes
    prompts: bool = False  # whether its rows need no answer

    @property
    def wanted(self) -> tuple[str, ...]:
        """The folded names of the fields, any of which is enough for a row."""
        if self.prompts:
            return (*QUESTIONS, "text")
        return (fold(self.text_field),) if self.text_field else USUAL_FIELDS

    def open(self) -> io.BufferedReader:
        """Open the file's bytes, as they are stored. The stream has no name to suggest a format."""
        file = self.file
        if file.url:
            folder = self.downloads and self.downloads / file.key
            return io.BufferedReader(RemoteFile(file.name, file.url, file.size, folder))
        return io.BufferedReader(io.FileIO(os.open(file.name, os.O_RDONLY)))


def in_batches(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Group items, each given with its size in characters, into lists of about `BATCH_CHARS`."""
    batch, total = [], 0
    for item, size in sized:
        batch.append(item)
        total += size + 64  # A row costs memory even when it is empty.
        if total >= BATCH_CHARS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def key_of(*values: Any) -> str:
    """Return a short digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]
