"""Turns part of a token cache into rows: cut from the stream, or packed with whole documents."""

import bisect
import collections
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fp8train.data import flags
from fp8train.data.cache import TokenCache
from fp8train.errors import UsageError

log = logging.getLogger(__name__)

_SCAN_TOKENS = 2**24


@dataclass(frozen=True)
class Span:
    """The tokens of a cache from `start` up to `stop`."""

    cache: TokenCache
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


class StreamRows:
    """Rows cut from a span in order. Neighbours share a token, so each token is a target once."""

    def __init__(self, span: Span, seq_len: int) -> None:
        self._span, self._seq_len = span, seq_len
        self.whole, rest = divmod(max(len(span) - 1, 0), seq_len)
        self.count = self.whole + bool(rest)

    def __getitem__(self, index: int) -> np.ndarray:
        """Return a row of `seq_len` + 1 tokens. The last row may be shorter."""
        start = self._span.start + index * self._seq_len
        return self._span.cache.read(start, min(start + self._seq_len + 1, self._span.stop))


class PackedRows:
    """Rows packed with whole documents, and then padded. The cache must hold `flags`.

    A text that is longer than a row goes on in another. A conversation is cut off instead, since
    an answer means nothing without its question, and is dropped if no answer is left.
    """

    def __init__(self, span: Span, seq_len: int) -> None:
        self._cache, self._size = span.cache, seq_len + 1
        self.cut = self.dropped = 0
        parts = []
        for start, stop in itertools.pairwise([*document_starts(span).tolist(), span.stop]):
            parts += self._parts(start, stop)
        self._rows = best_fit(parts, self._size)
        self.whole = self.count = len(self._rows)
        self.fill = sum(map(len, parts)) / max(self.count * self._size, 1)

    def __getitem__(self, index: int) -> np.ndarray:
        row, used = np.full(self._size, flags.PADDING, np.int32), 0
        for part in self._rows[index]:
            row[used : used + len(part)] = self._cache.read(part.start, part.stop)
            row[used] |= flags.FIRST | flags.UNSCORED
            used += len(part)
        return row

    def _parts(self, start: int, stop: int) -> list[range]:
        if stop - start <= self._size:
            return [range(start, stop)] if stop - start > 1 else []
        scored = self._cache.read(start + 1, start + self._size) & flags.UNSCORED == 0
        if scored.all():  # Only a text has no prompt.
            starts = range(start, stop - 1, self._size - 1)
            return [range(first, min(first + self._size, stop)) for first in starts]
        self.cut += bool(scored.any())
        self.dropped += not scored.any()
        return [range(start, start + self._size)] if scored.any() else []


Rows = StreamRows | PackedRows


def cut_rows(span: Span, seq_len: int, label: str, *, packed: bool) -> Rows:
    if not packed:
        return StreamRows(span, seq_len)
    rows = PackedRows(span, seq_len)
    if rows.dropped and not rows.count:
        raise UsageError(
            f"{label}: {rows.dropped:,} conversations have a prompt that is longer than a row of "
            f"{seq_len:,} tokens, and no other is left. Raise seq_len."
        )
    if rows.cut or rows.dropped:
        log.warning(
            f"{label}: {rows.cut + rows.dropped:,} conversations are longer than seq_len="
            f"{seq_len}, so {rows.cut:,} are cut off, and {rows.dropped:,} left out."
        )
    return rows


def document_starts(span: Span) -> np.ndarray:
    """Return the position at which each document of a span starts.

    A span that begins inside a document takes the rest of it for one.
    """
    found = [np.array([span.start] if len(span) else [], np.int64)]
    for start in range(span.start + 1, span.stop, _SCAN_TOKENS):
        entries = span.cache.read(start, min(start + _SCAN_TOKENS, span.stop))
        found.append(start + np.flatnonzero(entries & flags.FIRST))
    return np.concatenate(found)


def best_fit(parts: list[range], size: int) -> list[list[range]]:
    """Pack parts into rows of `size`: longest first, each into the fullest row that has room.

    Checkpoints depend on the result, so it must never change.

    >>> [list(map(len, row)) for row in best_fit([range(n) for n in (2, 5, 4, 3, 2)], 8)]
    [[5, 3], [4, 2, 2]]
    """
    rows: list[list[range]] = []
    by_room: dict[int, list[list[range]]] = collections.defaultdict(list)
    rooms: list[int] = []  # the keys of `by_room` that have a row, in order
    for part in sorted(parts, key=len, reverse=True):
        place = bisect.bisect_left(rooms, len(part))
        if place == len(rooms):
            rows.append([])
            room, row = size, rows[-1]
        else:
            room = rooms[place]
            row = by_room[room].pop()
            if not by_room[room]:
                del rooms[place]
        row.append(part)
        room -= len(part)
        if not by_room[room]:
            bisect.insort(rooms, room)
        by_room[room].append(row)
    return rows


def padded_batches(
    rows: Iterator[np.ndarray], shape: tuple[int, int], padding: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows in padded batches, each with the number of targets in each of its rows."""
    while chosen := list(itertools.islice(rows, shape[0])):
        batch, lengths = np.full(shape, padding, np.int32), np.zeros(shape[0], np.int32)
        for slot, row in enumerate(chosen):
            batch[slot, : len(row)], lengths[slot] = row, len(row) - 1
        yield batch, lengths


def count_targets(rows: np.ndarray, lengths: np.ndarray) -> int:
    """Count the scored targets among the first `lengths` targets of each row."""
    counted = np.arange(rows.shape[1] - 1) < lengths[:, None]
    return int((counted & (rows[:, 1:] & flags.UNSCORED == 0)).sum())
