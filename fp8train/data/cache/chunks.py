"""The chunks of a cache's folder. Each holds the tokens of one batch of one file.

Each writer appends tokens to a NAME.bin of its own, and then a line about them to NAME.jsonl. So no
two processes write to one file, and a kill loses at most the chunks in hand.
"""

import collections
import contextlib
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


class Chunk(NamedTuple):
    """A line of a NAME.jsonl. In NAME.bin, its documents' starts follow its tokens."""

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
    largest: list[Any]  # of its tokens, and where that stands
    notes: list[dict[str, Any]]
    file_notes: list[dict[str, Any]]  # of the whole file, so far

    def read(self, folder: Path) -> tuple[np.ndarray, np.ndarray] | None:
        """Its tokens and its documents' starts; or None, if they are not as they were written."""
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
    """Adds chunks to a folder, under a name that is later than any before it."""

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        self._name = f"{time.time_ns()}-{secrets.token_hex(4)}"
        self._folder, self._encoder, self._offset = folder, encoder, 0

    def write(
        self,
        place: tuple[str, int],
        encoded: Sequence[Encoded] | None,
        notes: list[dict[str, Any]],
        file_notes: list[dict[str, Any]],
    ) -> int:
        """Write a file's chunk of that number, or with None its end. Returns its tokens' count."""
        own = encoded or ()
        entries = self._encoder.entries(own)
        entries = entries.astype(entries.dtype.newbyteorder("<"), copy=False)
        places = itertools.accumulate((len(x.ids) for x in own), initial=0)
        starts = np.array([at for x, at in zip(own, places, strict=False) if x.piece.first], "<u4")
        content = entries.tobytes() + starts.tobytes()
        chunk = Chunk(
            *place,
            encoded is None,
            self._name,
            self._offset,
            zlib.crc32(content),
            entries.dtype.str,
            len(entries),
            len(starts),
            sum(bool(x.piece.messages) for x in own),
            sum(x.scored is not None for x in own),
            list(worst_id([(x.ids, x.piece.where) for x in own])),
            notes,
            file_notes,
        )
        line = json.dumps(chunk).encode()
        for suffix, data in (("bin", content), ("jsonl", b"%08x %s\n" % (zlib.crc32(line), line))):
            with (self._folder / f"{self._name}.{suffix}").open("ab") as file:
                file.write(data)
        self._offset += len(content)
        return len(entries)


class Catalog:
    """The chunks that a folder has, by file and number, but for those known to be `damaged`."""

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

    def run(self, file: str) -> list[Chunk]:
        """A file's chunks from its start, up to the first that is missing."""
        own = self._chunks[file]
        return [own[n] for n in itertools.takewhile(own.__contains__, itertools.count())]
