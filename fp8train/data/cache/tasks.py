"""Divides the tokenizing of a source into tasks, and carries one out."""

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fp8train.data.cache.chunks import Chunk, ChunkWriter
from fp8train.data.encoders import Encoder
from fp8train.data.notes import Notes
from fp8train.data.readers import data_file
from fp8train.data.readers.batches import read_batches
from fp8train.data.readers.data_file import DataFile, Reading
from fp8train.data.readers.locate import COMPRESSION_SUFFIXES

_TASKS_A_WORKER = 8  # about; so that none is left with much when the others are done
_PLACES_A_CHUNK = 10  # that a note names
_TRIM_EVERY = 32  # batches
_COMPRESSION = 3  # about how many characters a compressed byte holds


class Task(NamedTuple):
    """Of the files from `start` up to `stop`, each `parts`th batch from `part` on."""

    start: int
    stop: int
    part: int
    parts: int
    limit: int | None  # No batch with this number or a higher one is read.
    weight: float  # about how many characters it tokenizes


@dataclass
class Tokenizing:
    """What every task of one source needs."""

    folder: Path
    encoder: Encoder

    def __post_init__(self) -> None:
        self._writer: ChunkWriter | None = None  # Each process makes its own.

    def __call__(
        self, task: Task, readings: Sequence[tuple[Reading, set[int]]]
    ) -> Iterator[tuple[int, float]]:
        """Write the task's chunks, but for those of each file that are there already.

        After each one, yield its count of tokens and the share of the task that is done.
        """
        writer = self._writer = self._writer or ChunkWriter(self.folder, self.encoder)
        for index, (reading, done) in enumerate(readings):
            key, batches = reading.file.key, itertools.chain(read_batches(reading), [None])
            for number, batch in enumerate(itertools.islice(batches, task.limit)):
                if number % task.parts != task.part or number in done:
                    continue
                notes = Notes(most=_PLACES_A_CHUNK)
                encoded = list(self.encoder.encode(list(batch(notes)), notes)) if batch else None
                tokens = writer.write(
                    (key, number), encoded, notes.entries(), reading.notes.entries()
                )
                if number // task.parts % _TRIM_EVERY == _TRIM_EVERY - 1:
                    _trim_heap()
                share = max(reading.share, number / task.limit if task.limit else 0)
                yield tokens, (index + share) / len(readings)


def next_tasks(
    files: Sequence[DataFile], runs: Sequence[Sequence[Chunk]], max_tokens: int | None, workers: int
) -> list[Task]:
    """What to do next, given the chunks that each file has from its start. Nothing, once done."""
    open_files = [n for n, run in enumerate(runs) if not (run and run[-1].last)]
    limit = None
    if max_tokens and open_files:
        open_files, limit = _just_enough(files, runs, open_files, max_tokens)
    most = (limit or math.inf) * data_file.BATCH_CHARS
    weights = {n: min(_characters(files[n]), most) for n in open_files}
    share = max(sum(weights.values()) / (workers * _TASKS_A_WORKER), data_file.BATCH_CHARS)
    tasks: list[Task] = []
    for n, weight in weights.items():
        last = tasks[-1] if tasks else None
        if last and (last.stop, last.parts) == (n, 1) and last.weight + weight <= share:
            tasks[-1] = last._replace(stop=n + 1, weight=last.weight + weight)
            continue
        # Each worker would fetch for itself what `datasets` streams.
        parts = 1 if files[n].kind == "datasets" else min(math.ceil(weight / share), workers)
        tasks += [Task(n, n + 1, part, parts, limit, weight / parts) for part in range(parts)]
    return tasks


def _just_enough(
    files: Sequence[DataFile], runs: Sequence[Sequence[Chunk]], open_files: list[int], wanted: int
) -> tuple[list[int], int | None]:
    """The whole files that `wanted` tokens surely need; or else the next, up to a limit.

    It goes by the tokens so far, and so never by the number of workers.
    """
    first = open_files[0]
    counts = [sum(chunk.tokens for chunk in run) for run in runs[: first + 1]]
    if (missing := wanted - sum(counts)) <= 0:
        return [], None
    # Where files have given nothing, as many bytes again are tried, so that the rounds are few.
    pairs = zip(reversed(files[:first]), reversed(counts[:-1]), strict=True)
    barren = sum(file.size for file, _ in itertools.takewhile(lambda pair: not pair[1], pairs))
    sizes = itertools.accumulate(file.size for file in files[first:])
    stop = first + sum(size <= barren for size in sizes)
    if rate := max(
        (n / max(x.size, 1) for n, x in zip(counts[:-1], files, strict=False)), default=0
    ):
        expected = itertools.accumulate(rate * file.size for file in files[first:])
        stop = max(stop, first + sum(tokens <= missing + counts[-1] for tokens in expected))
    if stop > first:
        return [n for n in open_files if n < stop], None
    largest = max((chunk.tokens for run in runs[: first + 1] for chunk in run), default=0)
    # The first two rows of JSON are a batch of their own, and tell nothing of the others' size.
    more = math.ceil(missing / largest) if largest and len(runs[first]) > 1 else 2
    return [first], len(runs[first]) + more


def _trim_heap() -> None:
    """Have glibc give back its free pages. Long strings of many sizes would otherwise pile up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _characters(file: DataFile) -> int:
    packed = file.kind == "parquet" or file.name.lower().endswith(COMPRESSION_SUFFIXES)
    return max(file.size, 1) * (_COMPRESSION if packed else 1)
