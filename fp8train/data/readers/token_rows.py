"""Reads rows that are already tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fp8train.data.readers.fields import is_blank, parsed
from fp8train.data.readers.piece import Piece

MASKS = ("loss_mask", "assistant_masks", "assistant_mask", "completion_mask", "mask")
FIELDS = ("labels", "attention_mask", *MASKS)
_IGNORED = -100  # PyTorch's label for a token that is not scored


def from_tokens(row: Mapping[str, Any], field: str, where: str) -> Piece:
    """The ids in `field` without their padding, and which are scored. Raises `ValueError`."""
    ids = _numbers(row, field)

    def beside(name: str) -> np.ndarray:
        if len(values := _numbers(row, name)) != len(ids):
            raise ValueError(
                f'"{name}" has {len(values):,} entries for {len(ids):,} tokens. Repair the row.'
            )
        if name != "labels" and not np.isin(values, (0, 1)).all():
            raise ValueError(f'"{name}" may hold only 0 and 1. Repair the row.')
        return values

    given = {name: beside(name) for name in FIELDS if not is_blank(row.get(name))}
    scored, real = np.ones(len(ids), bool), given.get("attention_mask", np.ones(len(ids))) == 1
    for name in given.keys() & set(MASKS):
        scored &= given[name] == 1
    if (labels := given.get("labels")) is not None:
        scored &= labels != _IGNORED
        if (labels != ids)[scored & real].any():
            raise ValueError(
                f'each of the "labels" must be its own token or {_IGNORED}, as `transformers` '
                "takes them. Give them unshifted."
            )
    ids, scored = ids[real], scored[real]
    return Piece("", where=where, ids=ids, scored=None if scored[1:].all() else scored)


def _numbers(row: Mapping[str, Any], name: str) -> np.ndarray:
    value = parsed(row[name])
    flat = isinstance(value, list) and set(map(type, value)) <= {int, bool, float}
    numbers = np.array(value if flat else [0.5], np.float64)
    if not (np.abs(numbers) < 2**53).all() or (numbers % 1).any():
        raise ValueError(f'"{name}" must be a list of whole numbers. Repair the row.')
    return numbers.astype(np.int64)
