"""Divides the tokenizing of a source among workers, and does one worker's share."""

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp8train.data.cache.chunks import Chunk, ChunkWriter
from fp8train.data.readers import data_file
from fp8train.data.readers.batches import read_batches
from fp8train.data.readers.data_file import DataFile, Reading
from fp8train.data.readers.locate import COMPRESSION_SUFFIXES

_ASSIGNMENTS_A_WORKER = 8  # Several, so that all workers finish at about the same time.
_TRIM_EVERY = 32  # batches
_COMPRESSION = 3  # about how many characters a compressed byte holds


class Assignment(NamedTuple):
    """One worker's share of the files from `start` up to `stop`: each `parts`th batch."""

    start: int
    stop: int
    part: int  # the first batch
    parts: int
    limit: int | None  # No batch with this number or a higher one is read.
    weight: float  # about how many characters it tokenizes


def carry_out(
    writer: ChunkWriter, work: Assignment, readings: Sequence[tuple[Reading, set[int]]]
) -> Iterator[tuple[int, float]]:
    """Write an assignment's chunks. Each reading comes with the numbers of those that exist.

    After each chunk, yield its number of tokens and the share of the assignment that is done.
    """
    # glibc gives back its free pages on request. Long strings of many sizes would else pile up.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    for index, (reading, done) in enumerate(readings):
        batches = itertools.chain(read_batches(reading), [None])
        for number, batch in enumerate(itertools.islice(batches, work.limit)):
            if number % work.parts != work.part or number in done:
                continue
            tokens = writer.write(reading, number, batch)
            if trim and number // work.parts % _TRIM_EVERY == _TRIM_EVERY - 1:
                trim(0)
            share = max(reading.share, number / work.limit if work.limit else 0)
            yield tokens, (index + share) / len(readings)


def next_assignments(
    files: Sequence[DataFile],
    written: Sequence[Sequence[Chunk]],
    max_tokens: int | None,
    workers: int,
) -> list[Assignment]:
    """Plan the next round of work, given each file's first chunks. Empty once all is done."""
    open_files = [n for n, chunks in enumerate(written) if not (chunks and chunks[-1].last)]
    limit = None
    if max_tokens and open_files:
        open_files, limit = _just_enough(files, written, open_files, max_tokens)
    most = (limit or math.inf) * data_file.BATCH_CHARS
    weights = {n: min(_characters(files[n]), most) for n in open_files}
    share = max(sum(weights.values()) / (workers * _ASSIGNMENTS_A_WORKER), data_file.BATCH_CHARS)
    assignments: list[Assignment] = []
    for n, weight in weights.items():
        last = assignments[-1] if assignments else None
        if last and (last.stop, last.parts) == (n, 1) and last.weight + weight <= share:
            assignments[-1] = last._replace(stop=n + 1, weight=last.weight + weight)
            continue
        # Each worker would fetch for itself what `datasets` streams.
        parts = 1 if files[n].kind == "datasets" else min(math.ceil(weight / share), workers)
        assignments += [
            Assignment(n, n + 1, part, parts, limit, weight / parts) for part in range(parts)
        ]
    return assignments


def _just_enough(
    files: Sequence[DataFile],
    written: Sequence[Sequence[Chunk]],
    open_files: list[int],
    wanted: int,
) -> tuple[list[int], int | None]:
    """Choose the whole files that `wanted` tokens surely need, or else part of the next.

    Returns the files' indices and a limit of batches. Neither depends on the number of workers.
    """
    first = open_files[0]
    counts = [sum(chunk.tokens for chunk in chunks) for chunks in written[: first + 1]]
    if (missing := wanted - sum(counts)) <= 0:
        return [], None
    # Where files have given nothing, as many bytes again are tried, so that the rounds are few.
    pairs = zip(reversed(files[:first]), reversed(counts[:-1]), strict=True)
    barren = sum(file.size for file, _ in itertools.takewhile(lambda pair: not pair[1], pairs))
    sizes = itertools.accumulate(file.size for file in files[first:])
    stop = first + sum(size <= barren for size in sizes)
    rates = (n / max(file.size, 1) for n, file in zip(counts[:-1], files, strict=False))
    if rate := max(rates, default=0):  # in tokens a byte
        expected = itertools.accumulate(rate * file.size for file in files[first:])
        stop = max(stop, first + sum(tokens <= missing + counts[-1] for tokens in expected))
    if stop > first:
        return [n for n in open_files if n < stop], None
    largest = max((chunk.tokens for chunks in written[: first + 1] for chunk in chunks), default=0)
    # The first two rows of JSON are a batch of their own, and tell nothing of the others' size.
    more = math.ceil(missing / largest) if largest and len(written[first]) > 1 else 2
    return [first], len(written[first]) + more


def _characters(file: DataFile) -> int:
    packed = file.kind == "parquet" or file.name.lower().endswith(COMPRESSION_SUFFIXES)
    return max(file.size, 1) * (_COMPRESSION if packed else 1)
