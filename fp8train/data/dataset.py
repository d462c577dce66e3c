"""`Dataset`: what training asks of its data, whatever the task."""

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
        """The rows in an epoch."""

    def start(self) -> Position:
        """The position before the first batch."""

    def batch(
        self,
        position: Position,
        size: int,
        only: Sequence[int] | None = None,
        fork: Fork | None = None,
    ) -> tuple[np.ndarray, Position]:
        """The next `size` rows, or `only` those of them, and the position after all. Pure."""

    def identity(self) -> dict[str, Any]:
        """What decides the rows and their order."""

    def held_out_identity(self) -> dict[str, str]:
        """A digest of each source's held-out rows."""

    def describe(self, rows_drawn: int, start: Position | None = None) -> list[dict[str, Any]]:
        """Each source's counts, and its epochs once so many rows are drawn after `start`."""
