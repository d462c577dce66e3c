"""Reads rows that are already tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fp8train.data.readers.fields import is_blank, parsed
from fp8train.data.readers.piece import Piece

MASKS = ("loss_mask", "assistant_masks", "assistant_mask", "completion_mask", "mask")
_PER_TOKEN = ("labels", "attention_mask", *MASKS)
_OWNERS = ("segment_ids", "document_ids", "attention_mask")  # These may number a row's documents.
FIELDS = (*_PER_TOKEN, *_OWNERS, "position_ids", "seq_lengths", "cu_seqlens")
_IGNORED = -100  # PyTorch's label for a token that is not scored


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
