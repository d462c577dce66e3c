"""Joins a source's chunks into one sequence, and checks each on the way."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from fp8train.data.cache.chunks import Chunk
from fp8train.data.cache.tokens import EXTENT, CacheManifest, TokenCache
from fp8train.data.notes import Notes
from fp8train.data.readers.records import NO_TEXT


class DamagedChunks(Exception):
    """Some chunks fail their checksums. The argument holds each one's writer and offset."""


def join(
    folder: Path,
    files: Sequence[Sequence[Chunk]],
    max_tokens: int | None,
    progress: Callable[[int, float], None],
) -> TokenCache:
    """Join these files' chunks into a cache, up to `max_tokens`. Raises `DamagedChunks`."""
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
        raise DamagedChunks(damaged)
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
