"""Writes and lists a cache's chunks. Each holds the tokens of one batch of one file.

Each writer appends tokens to a NAME.bin of its own, and then a line about them to NAME.jsonl. So no
two processes write to one file, and a kill loses at most the chunks in hand.
"""

import collections
import contextlib
import functools
import itertools
import json
import secrets
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp8train.data.encoders import Encoded, Encoder, worst_id
from fp8train.data.notes import Notes


class Chunk(NamedTuple):
    """Describes a chunk, as a line of NAME.jsonl. In NAME.bin, document starts follow tokens."""

    file: str  # the key of the file that it was read from
    number: int
    last: bool  # An empty chunk marks a file's end.
    writer: str
    offset: int
    crc: int
    dtype: str
    tokens: int
    documents: int
    conversations: int
    masked: int  # the documents that are scored only in part, conversations included
    largest: list[Any]  # its largest token id, and the row that has it
    notes: list[dict[str, Any]]
    file_notes: list[dict[str, Any]]  # of the whole file, so far

    def read(self, folder: Path) -> tuple[np.ndarray, np.ndarray] | None:
        """Read the tokens and the documents' starts; or return None if they are damaged."""
        size = self.tokens * np.dtype(self.dtype).itemsize
        try:
            with (folder / f"{self.writer}.bin").open("rb") as file:
                file.seek(self.offset)
                content = file.read(size + 4 * self.documents)
        except FileNotFoundError:
            return None
        if zlib.crc32(content) != self.crc:
            return None
        starts = np.frombuffer(content, "<u4", self.documents, size)
        return np.frombuffer(content, self.dtype, self.tokens), starts


class ChunkWriter:
    """Appends chunks to a new pair of files, whose name sorts after all earlier ones."""

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        self._folder, self.encoder, self._offset = folder, encoder, 0

    @functools.cached_property
    def _name(self) -> str:
        """It is chosen at the first write, so that each worker's copy has its own."""
        return f"{time.time_ns()}-{secrets.token_hex(4)}"

    def write(
        self,
        file: str,
        number: int,
        last: bool,
        encoded: Sequence[Encoded],
        notes: Notes,
        file_notes: Notes,
    ) -> int:
        """Write one chunk, and return its number of tokens. `Chunk` explains the arguments."""
        entries = self.encoder.entries(encoded)
        entries = entries.astype(entries.dtype.newbyteorder("<"), copy=False)
        places = itertools.accumulate((len(x.ids) for x in encoded), initial=0)
        firsts = (x.piece.first for x in encoded)
        starts = np.array(list(itertools.compress(places, firsts)), "<u4")
        content = entries.tobytes() + starts.tobytes()
        chunk = Chunk(
            file,
            number,
            last,
            self._name,
            self._offset,
            zlib.crc32(content),
            entries.dtype.str,
            len(entries),
            len(starts),
            sum(bool(x.piece.messages) for x in encoded),
            sum(x.scored is not None for x in encoded),
            list(worst_id([(x.ids, x.piece.where) for x in encoded])),
            notes.entries(),
            file_notes.entries(),
        )
        line = json.dumps(chunk).encode()
        for suffix, data in (("bin", content), ("jsonl", b"%08x %s\n" % (zlib.crc32(line), line))):
            with (self._folder / f"{self._name}.{suffix}").open("ab") as stream:
                stream.write(data)
        self._offset += len(content)
        return len(entries)


class Catalog:
    """Lists a folder's chunks by file and number, without those known to be `damaged`."""

    def __init__(self, folder: Path, damaged: set[tuple[str, int]]) -> None:
        self._chunks: dict[str, dict[int, Chunk]] = collections.defaultdict(dict)
        for path in sorted(folder.glob("*.jsonl")):
            with path.open("rb") as lines:
                for line in lines:
                    with contextlib.suppress(ValueError):  # A kill may have cut it short.
                        if int(line[:8], 16) == zlib.crc32(line[9:-1]):
                            chunk = Chunk(*json.loads(line[9:]))
                            if not chunk.tokens or (chunk.writer, chunk.offset) not in damaged:
                                self._chunks[chunk.file][chunk.number] = chunk

    def numbers(self, file: str) -> set[int]:
        return set(self._chunks[file])

    def first_chunks(self, file: str) -> list[Chunk]:
        """Return a file's chunks from its start, up to the first that is missing."""
        own = self._chunks[file]
        return [own[n] for n in itertools.takewhile(own.__contains__, itertools.count())]
