"""Reads Megatron's indexed data sets: token ids in NAME.bin, and their documents in NAME.idx."""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fp8train.data.readers import data_file
from fp8train.data.readers.data_file import Reading
from fp8train.data.readers.piece import Piece
from fp8train.errors import UsageError

# The magic, the version, a code for the ids' type, and the counts of sequences and of document
# bounds. Then come each sequence's length, each one's place in NAME.bin, and the bounds.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_WINDOW = 2**14  # documents


def megatron_batches(reading: Reading) -> Iterator[Iterator[Piece]]:
    """Yield the documents in batches, and check the index on the way."""
    tokens, size = Path(reading.file.name), reading.file.size
    index = tokens.with_suffix(".idx")

    def refuse(cause: str) -> UsageError:
        return UsageError(f"{index} is no index of {tokens}: {cause}. Write or fetch both again.")

    def read(dtype: str, at: int, start: int, stop: int) -> np.ndarray:
        return np.fromfile(index, dtype, stop - start, offset=at + start * np.dtype(dtype).itemsize)

    if not index.is_file():
        raise UsageError(f"{index} does not exist, and Megatron's {tokens} needs it. Put it there.")
    header = read("u1", 0, 0, _HEADER.size).tobytes().ljust(_HEADER.size, b"?")
    magic, version, code, sequences, bounds = _HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _DTYPES:
        raise refuse("its header is not that of Megatron's version 1, with whole numbers as ids")
    places_at, bounds_at = _HEADER.size + 4 * sequences, _HEADER.size + 12 * sequences
    if index.stat().st_size < bounds_at + 8 * bounds:
        raise refuse("it is cut short")

    dtype, sequence, place = np.dtype(_DTYPES[code]), 0, 0
    for first in range(0, bounds - 1, _WINDOW):
        own = read("<i8", bounds_at, first, min(first + _WINDOW + 1, bounds))
        if own[0] != sequence or own[-1] > sequences or (np.diff(own) < 0).any():
            raise refuse("its documents are out of order")
        lengths = read("<i4", _HEADER.size, own[0], own[-1]).astype(np.int64)
        places = place + np.append(0, lengths.cumsum()) * dtype.itemsize
        if (lengths < 0).any() or (read("<i8", places_at, own[0], own[-1]) != places[:-1]).any():
            raise refuse("its sequences do not follow each other")
        starts, sequence, place = places[own - own[0]], own[-1], places[-1]
        if place > size:
            raise refuse(f"it needs more than the {size:,} bytes that are there")
        cuts = np.flatnonzero(np.diff(starts[:-1] // data_file.BATCH_CHARS, prepend=-1))
        for start, stop in zip(cuts, [*cuts[1:], len(starts) - 1], strict=True):
            reading.share = starts[stop] / max(size, 1)
            yield _documents(str(tokens), dtype, starts[start : stop + 1], first + int(start) + 1)
    if place != size:
        raise refuse(f"its documents cover {place:,} of {size:,} bytes")


def _documents(path: str, dtype: np.dtype, starts: np.ndarray, first: int) -> Iterator[Piece]:
    ends = (starts[1:] - starts[0]) // dtype.itemsize
    ids = np.fromfile(path, dtype, ends[-1], offset=starts[0])
    for number, (start, stop) in enumerate(itertools.pairwise([0, *ends.tolist()]), first):
        yield Piece("", ids=ids[start:stop], where=f"{path}, document {number}")
