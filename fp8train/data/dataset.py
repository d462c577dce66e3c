"""Defines what training asks of its data, for any kind of model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

Position = dict[str, int]
"""How many rows each source has given: all that a checkpoint needs to know of the data."""


@dataclass(frozen=True)
class Fork:
    """How far the parent run had read its data when this run branched from it.

    Sources are under the branch's names. The default is that of a run with no parent.
    """

    mixed_from: dict[str, int] = field(default_factory=dict)
    """How many rows each source had given when this mixture began. Shares count from there."""

    shuffled_as: dict[str, str] = field(default_factory=dict)
    """The name that seeds each source's shuffle, if it had another name in the parent."""

    other_tokens: int = 0
    """The tokens that the run has trained on, but that no source's rows count."""


class HeldOutSet(NamedTuple):
    """Rows that are only scored, and their share of `val_loss`."""

    rows: Any  # It is indexed by number.
    size: int
    share: float

    def sample(self, max_tokens: int | None, seq_len: int) -> Iterator[Any]:
        """Yield evenly spaced rows, within this set's share of `max_tokens`."""
        allowed = max(int(max_tokens * self.share) // seq_len, 1) if max_tokens else self.size
        count = min(self.size, allowed)
        return (self.rows[nth * self.size // count] for nth in range(count))


def validation(
    sets: Mapping[str, HeldOutSet], scores: Mapping[str, Mapping[str, float]]
) -> dict[str, float]:
    """Name each score's mean over the sets as it is logged; and each set's own, if it has a name.

    >>> sets = {"a": HeldOutSet([], 1, 0.75), "b": HeldOutSet([], 1, 0.25)}
    >>> validation(sets, {"a": {"loss": 1.0}, "b": {"loss": 5.0}})
    {'val_loss': 2.0, 'val_loss/a': 1.0, 'val_loss/b': 5.0}
    """
    scored, found = {label: own for label, own in scores.items() if own}, {}
    total = sum(sets[label].share for label in scored)
    for key in next(iter(scored.values()), ()):
        found[f"val_{key}"] = sum(sets[n].share * own[key] for n, own in scored.items()) / total
        if list(sets) != ["data"]:
            found |= {f"val_{key}/{label}": own[key] for label, own in scored.items()}
    return found


class Dataset(Protocol):
    """Rows of integers, addressed by position."""

    @property
    def size(self) -> int:
        """The number of rows in an epoch."""

    def start(self) -> Position:
        """Return the position before the first batch."""

    def batch(
        self,
        position: Position,
        size: int,
        only: Sequence[int] | None = None,
        fork: Fork | None = None,
    ) -> tuple[np.ndarray, Position]:
        """Return the next `size` rows, or `only` some of them, and the next position."""

    def identity(self) -> dict[str, Any]:
        """Return all that decides the rows and their order, for a resume to compare."""

    def held_out_identity(self) -> dict[str, str]:
        """Return a digest of each source's held-out rows."""

    def describe(self, rows_drawn: int, start: Position | None = None) -> list[dict[str, Any]]:
        """Return each source's counts, and its epochs after `rows_drawn` more than `start`."""
