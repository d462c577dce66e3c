"""Defines what training asks of its data, for any kind of model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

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
