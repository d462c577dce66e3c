"""Two models' losses on the same rows, and the shift between them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import stdtrit

from fp8train.data import flags
from fp8train.data.rows import padded_batches
from fp8train.inference.quantizing.rows import RowSample
from fp8train.inference.runner import Runner
from fp8train.inference.score import batch_shape

CONFIDENCE = 0.95
_FEWEST_UNITS = 8  # Fewer rows than this are cut into stretches, to show a spread.


def batches(runner: Runner, sample: RowSample, most: int) -> Iterator[jax.Array]:
    """Yield the rows in batches on the devices. Their shape suits a sample of `most` rows."""
    shape = batch_shape(runner, most, sample.seq_len)
    for batch, _ in padded_batches(iter(sample.rows), shape, flags.PADDING):
        yield jax.device_put(batch, runner.layout.sharding(("batch", None), shape))


class RowLosses(NamedTuple):
    """The loss of each scored token, row by row."""

    rows: list[np.ndarray]

    @classmethod
    def of(
        cls, score: Callable[[jax.Array], jax.Array], placed: Iterator[jax.Array], sample: RowSample
    ) -> "RowLosses":
        """Score a sample, which is `placed` in batches, with a function for each token's loss."""
        found = (row for batch in placed for row in np.asarray(score(batch), float))
        pairs = zip(sample.rows, found, strict=False)  # The last batch is padded.
        return cls([x[: len(row) - 1][row[1:] & flags.UNSCORED == 0] for row, x in pairs])

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    @property
    def mean(self) -> float:
        return float(np.concatenate(self.rows).mean())

    def totals(self) -> np.ndarray:
        """Return the summed loss of each row, or of each stretch if the rows are few."""
        cuts = -(-_FEWEST_UNITS // len(self.rows))
        return np.array([x.sum() for row in self.rows for x in np.array_split(row, cuts)])


class Shift(NamedTuple):
    """By what share a loss has risen, and the ends of that estimate's 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def between(cls, before: RowLosses, after: RowLosses) -> "Shift":
        """Compare two models row by row, so that it does not matter how hard each row is.

        >>> before, after = (RowLosses([np.array([x, 2 * x])] * 8) for x in (1.0, 1.5))
        >>> Shift.between(before, after)
        Shift(mean=0.5, low=0.5, high=0.5)
        """
        old, new = before.totals(), after.totals()
        ratio = new.sum() / old.sum()
        error = (new - ratio * old).std(ddof=1) / np.sqrt(len(old)) / old.mean()  # a ratio's
        reach = stdtrit(len(old) - 1, (1 + CONFIDENCE) / 2) * error
        return cls(*(float(ratio - 1 + x) for x in (0, -reach, reach)))

    def surely_above(self, limit: float) -> bool:
        """Return whether all of the interval is above `limit`. A loss that is NaN is."""
        return not self.low <= limit
