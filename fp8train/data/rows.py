"""Turns part of a token cache into rows: cut from the stream, or packed with whole documents."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fp8train.data import flags
from fp8train.data.best_fit import parts_of, spread
from fp8train.data.cache.build import OnProgress
from fp8train.data.cache.tokens import Span
from fp8train.data.packing import PackedRows
from fp8train.errors import UsageError, warn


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


Rows = StreamRows | PackedRows


def cut_rows(
    span: Span,
    seq_len: int,
    label: str,
    progress: OnProgress,
    packed: bool,
    fill: int | None = None,
) -> Rows:
    """Cut a span into rows, and give a notice of conversations that are too long for one."""
    if not packed:
        return StreamRows(span, seq_len)
    rows = PackedRows(span, seq_len, functools.partial(progress, f"packing {label}"), fill)
    if rows.dropped and not rows.count:
        raise UsageError(
            f"{label}: {rows.dropped:,} conversations have a prompt that is longer than a row of "
            f"{seq_len:,} tokens, and no other is left. Raise seq_len."
        )
    if rows.cut or rows.dropped:
        # A span lies at the start of its source or at the end.
        before = span.cache.manifest.documents - rows.documents if span.start else 0
        numbers = ", ".join(f"{before + index + 1}" for index in rows.too_long)
        warn(
            f"{label}: {rows.cut + rows.dropped:,} conversations are longer than seq_len="
            f"{seq_len}, so {rows.cut:,} are cut off, and {rows.dropped:,} left out. The first are "
            f"documents {numbers}.",
            once=True,
        )
    return rows


def pack(lengths: Sequence[int], size: int, fill: int | None = None) -> list[list[int]]:
    """Pack things of these lengths into rows of `size`. Returns the indices in each row.

    >>> pack([2, 5, 4, 3, 2], 8)
    [[1, 3], [2, 0, 4]]
    """
    order = np.argsort(-np.array(lengths), kind="stable").tolist()
    placements = spread(np.bincount(lengths, minlength=size + 1).tolist(), fill or size)
    rows = range(int(placements["high"].max()) + 1)
    return [[order[part] for part, _ in parts_of(placements, row)] for row in rows]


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
