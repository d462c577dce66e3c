"""Packs whole documents into rows. The packing is worked out once, and stored."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from fp8train.data import flags
from fp8train.data.best_fit import PLACEMENT, parts_of, spread
from fp8train.data.cache.tokens import Span
from fp8train.files import flush, make_folder, read_object, write_atomically

_SCAN_TOKENS = 2**21
_SORTED_PARTS = 2**19  # at a time
_NAMED = 10  # of the documents that are too long


class PackedRows:
    """A span's documents in padded rows. The cache must hold `flags`.

    A text that is longer than a row goes on in another. A conversation is cut off instead, since
    an answer means nothing without its question, and is dropped if no answer is left.
    """

    def __init__(
        self,
        span: Span,
        seq_len: int,
        progress: Callable[[int, float], None],
        fill: int | None = None,
    ) -> None:
        self._cache, self._size = span.cache, seq_len + 1
        name = f"{span.cache.manifest.digest[:16]}-{span.start}-{span.stop}-{seq_len}"
        name += f"-{fill}" if fill else ""
        self._path = path = span.cache.folder / "packing" / f"{name}.rows"
        if not (stored := _stored(path)):
            make_folder(path.parent, "data.cache_dir")
            with filelock.FileLock(path.with_suffix(".lock")):
                stored = _stored(path) or _pack(span, self._size, fill, path, progress)
        self._placements = np.fromfile(path, PLACEMENT, offset=8 * stored["parts"])
        self.whole = self.count = int(self._placements["high"].max(initial=-1)) + 1
        self.fill = stored["tokens"] / max(self.count * self._size, 1)
        self.cut, self.dropped = stored["cut"], stored["dropped"]
        self.too_long: list[int] = stored["too_long"]  # the indices of the first such documents
        self.documents: int = stored["documents"]

    def __getitem__(self, index: int) -> np.ndarray:
        row, used = np.full(self._size, flags.PADDING, np.int32), 0
        with self._path.open("rb", buffering=0) as file:
            for part, length in parts_of(self._placements, index):
                start = int.from_bytes(os.pread(file.fileno(), 8, 8 * part), "little")
                row[used : used + length] = self._cache.read(start, start + length)
                row[used] |= flags.FIRST | flags.UNSCORED
                used += length
        return row


def document_starts(span: Span, *, backward: bool = False) -> Iterator[np.ndarray]:
    """Yield where the span's documents start, a stretch at a time."""
    stretches = range(span.start, span.stop, _SCAN_TOKENS)
    for start in reversed(stretches) if backward else stretches:
        entries = span.cache.read(start, min(start + _SCAN_TOKENS, span.stop))
        yield start + np.flatnonzero(entries & flags.FIRST)


def _stored(path: Path) -> dict[str, Any]:
    """Read the counts of the packing at `path`; {} if it is missing or has changed."""
    stored = read_object(path.with_suffix(".json"))
    return stored if path.exists() and stored.get("stamp") == _stamp(path) else {}


def _stamp(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns]


def _pack(
    span: Span, size: int, fill: int | None, path: Path, progress: Callable[[int, float], None]
) -> dict[str, Any]:
    """Write each part's start, in the order of packing, and then the placements."""
    counts = np.zeros(size + 1, np.int64)
    stored: dict[str, Any] = {"cut": 0, "dropped": 0, "too_long": [], "documents": 0}
    partial = path.with_suffix(".partial")
    with tempfile.TemporaryFile(dir=path.parent) as unsorted, partial.open("wb") as file:
        for starts, lengths in _documents(span):
            done = int(starts[-1] + lengths[-1]) - span.start
            _cut_conversations(span, starts, lengths, size, stored)
            parts = _parts(starts, lengths, size)
            counts += np.bincount(parts[:, 1], minlength=size + 1)
            unsorted.write(parts.tobytes())
            progress(done, done / len(span))
        _sort(unsorted, counts, file)
        file.seek(8 * int(counts.sum()))
        file.write(spread(counts.tolist(), fill or size).tobytes())
    flush(partial)
    partial.replace(path)
    tokens = int(counts @ np.arange(size + 1))
    stored |= {"parts": int(counts.sum()), "tokens": tokens, "stamp": _stamp(path)}
    write_atomically(path.with_suffix(".json"), json.dumps(stored))
    return stored


def _documents(span: Span) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield documents' starts and lengths. The rest of one that the span cuts counts as one."""
    last = span.start
    for found in document_starts(span):
        if len(bounds := np.append(last, found[found > last])) > 1:
            yield bounds[:-1], np.diff(bounds)
            last = bounds[-1]
    if len(span):
        yield np.array([last]), np.array([span.stop - last])


def _cut_conversations(
    span: Span, starts: np.ndarray, lengths: np.ndarray, size: int, tally: dict[str, Any]
) -> None:
    """Shorten the `lengths` of conversations that exceed a row, and count them in `tally`."""
    for index in np.flatnonzero(lengths > size).tolist() if span.cache.manifest.masked else ():
        start = int(starts[index])
        scored = span.cache.read(start + 1, start + size) & flags.UNSCORED == 0
        if not scored.all():  # Only a text has no prompt.
            lengths[index] = size * scored.any()
            tally["cut" if scored.any() else "dropped"] += 1
            if len(tally["too_long"]) < _NAMED:
                tally["too_long"].append(tally["documents"] + index)
    tally["documents"] += len(starts)


def _parts(starts: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    """Split documents into parts that fit a row, and return each part's start and length."""
    # Neighbouring parts share a token, so each token is a target once.
    pieces = -(np.maximum(lengths - 1, 0) // (1 - size))
    document = np.repeat(np.arange(len(starts)), pieces)
    offsets = (np.arange(len(document)) - (pieces.cumsum() - pieces)[document]) * (size - 1)
    own = (starts[document] + offsets, np.minimum(lengths[document] - offsets, size))
    return np.stack(own, axis=1).astype("<i8")


def _sort(unsorted: IO[bytes], counts: np.ndarray, file: IO[bytes]) -> None:
    """Write the parts' starts, longest part first, and otherwise in their order."""
    places = counts[::-1].cumsum()[::-1] - counts  # where the next of each length goes
    unsorted.seek(0)
    while content := unsorted.read(16 * _SORTED_PARTS):
        starts, lengths = np.frombuffer(content, "<i8").reshape(-1, 2).T
        order = np.argsort(lengths, kind="stable")
        found, firsts = np.unique(lengths[order], return_index=True)
        for length, own in zip(found, np.split(starts[order], firsts[1:]), strict=True):
            file.seek(8 * int(places[length]))
            file.write(own.tobytes())
            places[length] += len(own)
