"""Defines what training asks of its data, for any kind of model."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fp8train.data.fork import Fork

Position = dict[str, int]
"""How many rows each source has given: all that a checkpoint needs to know of the data."""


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
