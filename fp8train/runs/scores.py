"""A run's validation losses: which is the best, and how long ago that was."""

import math
from collections.abc import Container
from pathlib import Path

from fp8train.files import read_object, read_steps
from fp8train.tracking.trackers.jsonl import METRICS

INPUTS = "inputs.json"
BEST = "best"
"""Stands for a step wherever one is named."""


class Scores(dict[int, float]):
    """The validation loss at each step that was evaluated, in order."""

    @classmethod
    def read(cls, run: Path, until: float = math.inf) -> "Scores":
        """Read a run's scores, leaving out any from before its held-out data last changed."""
        after = read_object(run / INPUTS).get("held_out_since", 0)
        scores = cls()
        for row in read_steps(run / METRICS):
            if "val_loss" in row and after < row["step"] <= until:
                scores.add(row["step"], row["val_loss"])
        return scores

    def add(self, step: int, loss: float | None) -> None:
        self[step] = loss if isinstance(loss, int | float) and math.isfinite(loss) else math.inf

    def best(self, among: Container[int] | None = None) -> int | None:
        """The earliest step that has the lowest loss."""
        steps = (n for n, x in self.items() if x < math.inf and (among is None or n in among))
        return min(steps, key=self.__getitem__, default=None)

    def outlast(self, patience: int | None) -> bool:
        """Whether early stopping is due: `patience` evaluations have passed with no new best."""
        best = self.best() or 0
        return patience is not None and sum(step > best for step in self) >= patience
