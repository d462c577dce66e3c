"""Reads data that is already tokens: rows of ids, and Megatron's NAME.bin with its NAME.idx."""

import itertools
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.data.readers import data_file
from fp8train.data.readers.data_file import Reading
from fp8train.data.readers.fields import is_blank, parsed
from fp8train.data.readers.piece import Piece
from fp8train.errors import UsageError

MASKS = ("loss_mask", "assistant_masks", "assistant_mask", "completion_mask", "mask")
_PER_TOKEN = ("labels", "attention_mask", *MASKS)
_OWNERS = ("segment_ids", "document_ids", "attention_mask")  # These may number a row's documents.
FIELDS = (*_PER_TOKEN, *_OWNERS, "position_ids", "seq_lengths", "cu_seqlens")
_IGNORED = -100  # PyTorch's label for a token that is not scored
# NAME.idx has the magic, the version, a code for the ids' type, and the counts of sequences and of
# document bounds. Then come each sequence's length, each one's place in NAME.bin, and the bounds.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_WINDOW = 2**14  # documents


def from_tokens(row: Mapping[str, Any], field: str, where: str) -> list[Piece]:
    """Return the documents in `field`, unpadded and with their masks. Raises `ValueError`."""
    ids = _numbers(row, field)

    def beside(name: str) -> np.ndarray:
        if len(values := _numbers(row, name)) != len(ids):
            raise ValueError(
                f'"{name}" has {len(values):,} entries for {len(ids):,} tokens. Repair the row.'
            )
        if name in MASKS and not np.isin(values, (0, 1)).all():
            raise ValueError(f'"{name}" may hold only 0 and 1. Repair the row.')
        return values

    names = (*_PER_TOKEN, *_OWNERS, "position_ids")
    given = {name: beside(name) for name in names if not is_blank(row.get(name))}
    scored, real = np.ones(len(ids), bool), given.get("attention_mask", np.ones(len(ids))) > 0
    for name in given.keys() & set(MASKS):
        scored &= given[name] == 1
    if (labels := given.get("labels")) is not None:
        scored &= labels != _IGNORED
        if (labels != ids)[scored & real].any():
            raise ValueError(
                f'each of the "labels" must be its own token or {_IGNORED}, as `transformers` '
                "takes them. Give them unshifted."
            )
    owners = _owners(row, given, len(ids))[real]
    ids, scored, cuts = ids[real], scored[real], np.flatnonzero(np.diff(owners)) + 1
    if not len(cuts):
        return [Piece("", where=where, ids=ids, scored=None if scored[1:].all() else scored)]
    parts = zip(np.split(ids, cuts), np.split(scored, cuts), strict=True)
    return [Piece("", where=where, ids=own, scored=mask) for own, mask in parts]


def _owners(row: Mapping[str, Any], given: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """Number each token's document, in a row that may have been packed elsewhere."""
    starts = np.zeros(count + 1, bool)
    for name in given.keys() & set(_OWNERS):
        if name != "attention_mask" or given[name].max(initial=0) > 1:
            starts[1:count] |= np.diff(given[name]) != 0
    if (positions := given.get("position_ids")) is not None:
        starts[1:count] |= np.diff(positions) <= 0
    for name in ("seq_lengths", "cu_seqlens"):
        if not is_blank(parsed(row.get(name))):
            ends = _numbers(row, name).cumsum() if name == "seq_lengths" else _numbers(row, name)
            if ends.min() < 0 or ends.max() > count:
                raise ValueError(f'"{name}" does not fit its {count:,} tokens. Repair the row.')
            starts[ends] = True
    return starts[:count].cumsum()


def _numbers(row: Mapping[str, Any], name: str) -> np.ndarray:
    value = parsed(row[name])
    flat = isinstance(value, list) and set(map(type, value)) <= {int, bool, float}
    numbers = np.array(value if flat else [0.5], np.float64)
    if not (np.abs(numbers) < 2**53).all() or (numbers % 1).any():
        raise ValueError(f'"{name}" must be a list of whole numbers. Repair the row.')
    return numbers.astype(np.int64)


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
