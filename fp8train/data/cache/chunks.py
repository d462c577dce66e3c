"""Writes, lists and joins a cache's chunks. Each holds the tokens of one batch of one file.

Each writer appends tokens to a NAME.bin of its own, and then a line about them to NAME.jsonl. So no
two processes write to one file, and a kill loses at most the chunks in hand.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp8train.data.cache.tokens import EXTENT, CacheManifest, TokenCache
from fp8train.data.encoders import Encoder, worst_id
from fp8train.data.notes import Notes
from fp8train.data.readers.batches import PieceBatch
from fp8train.data.readers.data_file import Reading
from fp8train.data.readers.records import NO_TEXT

_PLACES_A_CHUNK = 10  # that each note lists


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


Catalog = dict[str, dict[int, Chunk]]  # by the file's key, and the chunk's number


class ChunkWriter:
    """Appends chunks to a new pair of files, whose name sorts after all earlier ones."""

    def __init__(self, folder: Path, encoder: Encoder) -> None:
        self._folder, self._encoder, self._offset = folder, encoder, 0

    @functools.cached_property
    def _name(self) -> str:
        """It is chosen at the first write, so that each worker's copy has its own."""
        return f"{time.time_ns()}-{secrets.token_hex(4)}"

    def write(self, reading: Reading, number: int, batch: PieceBatch | None) -> int:
        """Tokenize a batch as one chunk, and return its number of tokens. None ends the file."""
        notes = Notes(most=_PLACES_A_CHUNK)
        encoded = list(self._encoder.encode(list(batch(notes)), notes)) if batch else []
        entries = self._encoder.entries(encoded)
        entries = entries.astype(entries.dtype.newbyteorder("<"), copy=False)
        places = itertools.accumulate((len(x.ids) for x in encoded), initial=0)
        firsts = (x.piece.first for x in encoded)
        starts = np.array(list(itertools.compress(places, firsts)), "<u4")
        content = entries.tobytes() + starts.tobytes()
        chunk = Chunk(
            reading.file.key,
            number,
            not batch,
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
            reading.notes.entries(),
        )
        line = json.dumps(chunk).encode()
        for suffix, data in (("bin", content), ("jsonl", b"%08x %s\n" % (zlib.crc32(line), line))):
            with (self._folder / f"{self._name}.{suffix}").open("ab") as stream:
                stream.write(data)
        self._offset += len(content)
        return len(entries)


def list_chunks(folder: Path, damaged: set[tuple[str, int]]) -> Catalog:
    """List a folder's chunks, without those known to be `damaged`."""
    chunks: Catalog = collections.defaultdict(dict)
    for path in sorted(folder.glob("*.jsonl")):
        with path.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):  # A kill may have cut it short.
                    if int(line[:8], 16) == zlib.crc32(line[9:-1]):
                        chunk = Chunk(*json.loads(line[9:]))
                        if not chunk.tokens or (chunk.writer, chunk.offset) not in damaged:
                            chunks[chunk.file][chunk.number] = chunk
    return chunks


def join(
    folder: Path,
    files: Sequence[Sequence[Chunk]],
    max_tokens: int | None,
    progress: Callable[[int, float], None],
) -> TokenCache | set[tuple[str, int]]:
    """Join the chunks into a cache, up to `max_tokens`; or return the places of damaged ones."""
    chunks, notes = _up_to(files, max_tokens)
    total = sum(chunk.tokens for chunk in chunks)
    dtype = np.result_type(*{chunk.dtype for chunk in chunks}, "u1").newbyteorder("<")
    digest, damaged, extents = hashlib.sha256(), set(), []
    blobs: dict[str, int] = {}
    tokens = documents = conversations = masked = 0
    for chunk in chunks:
        if (content := chunk.read(folder)) is None:
            damaged.add((chunk.writer, chunk.offset))
            continue
        entries, starts = content
        if max_tokens and (room := max_tokens - tokens) < len(entries):
            stop = starts[starts <= room].max(initial=0) if chunk.masked else room  # Cut no chat.
            entries, starts = entries[:stop], starts[starts < stop]
        digest.update(entries.astype(dtype, copy=False).data)
        tokens, documents = tokens + len(entries), documents + len(starts)
        conversations += min(chunk.conversations, len(starts))
        masked += min(chunk.masked, len(starts))
        blob = blobs.setdefault(f"{chunk.writer}.bin", len(blobs))
        extents.append((tokens, chunk.offset, blob, entries.itemsize))
        progress(tokens, tokens / total)
    if damaged:
        return damaged
    manifest = CacheManifest(
        tokens,
        documents,
        notes.count(NO_TEXT),
        dtype.str,
        digest.hexdigest(),
        conversations,
        masked,
        max((chunk.largest for chunk in chunks), default=[0, ""]),
        notes.entries(),
    )
    return TokenCache(folder, manifest, list(blobs), np.array(extents, EXTENT))


def _up_to(files: Sequence[Sequence[Chunk]], max_tokens: int | None) -> tuple[list[Chunk], Notes]:
    """Return the chunks with tokens, up to `max_tokens` in all, and their notes."""
    chunks, notes, tokens = [], Notes(), 0
    for file in files:
        file_notes = []
        for chunk in file:
            if max_tokens and tokens >= max_tokens:
                break
            chunks += [chunk] * bool(chunk.tokens)
            tokens, file_notes = tokens + chunk.tokens, chunk.file_notes
            notes.extend(chunk.notes)
        notes.extend(file_notes)
    return chunks, notes
