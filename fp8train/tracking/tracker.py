"""`Tracker`: a destination for a run's numbers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.config.registry import Registry
from fp8train.tracking import tags
from fp8train.tracking.tensors import TensorStats

ALWAYS = ("jsonl", "tensorboard", "console")
"""The trackers that every run has."""


@dataclass(frozen=True)
class RunInfo:
    """What a tracker is told of the run that it follows."""

    folder: Path
    config: dict[str, Any]  # as in the folder's config.yaml
    resume_after: int  # the step that it goes on from. Later steps that were logged come again.
    unit: str = "tokens"  # what its speed is counted in


@dataclass(frozen=True)
class Record:
    """One logged step."""

    step: int
    metrics: dict[str, Any]  # its row of metrics.jsonl
    tensors: TensorStats = field(default_factory=dict)
    loads: np.ndarray | None = None  # layers by experts: each one's tokens, over an even share

    def scalars(self) -> dict[str, float]:
        """Every number, under TensorBoard's tags, such as "train/loss"."""
        return (
            tags.of_metrics(self.metrics)
            | tags.of_tensors(self.tensors)
            | tags.of_loads(self.loads)
        )


class Tracker:
    """Receives a run's numbers. Override what you need: each method does nothing by default.

    Only process 0 has trackers. They are made anew at each start, and after a recovery.
    """

    @classmethod
    def check(cls) -> None:
        """Raise an error if it cannot work here. It is called before the data and the compile."""

    def __init__(self, run: RunInfo) -> None:
        self.run = run

    def advance(self, step: int, loss: float, seconds: float) -> None:
        """Note that a step has ended. It is called for every step, so it must be quick."""

    def log(self, record: Record) -> None:
        """Record a logged step: one in `log.every`, and each one that is evaluated."""

    def log_diagnostics(self, step: int, tensors: TensorStats) -> None:
        """Record each quantized tensor's "error", "outrun" and "exponents"."""

    def log_sample(self, step: int, prompt: str, text: str) -> None:
        """Record what the model made of `eval.prompt`."""

    def log_answers(self, step: int, answers: list[dict[str, Any]]) -> None:
        """Record some of a logged step's samples: each one's "prompt", "text" and "reward"."""

    def log_guard(self, entry: dict[str, Any]) -> None:
        """Record what the guard has found and done: a line of guard.jsonl."""

    def close(self) -> None:
        """Finish writing. It is called however the loop ends."""


TRACKERS = Registry[type[Tracker]]("tracker", "tracking.trackers", type[Tracker])


def register_tracker(name: str, cls: type[Tracker]) -> None:
    """Let `trackers=[NAME]` add `cls` to a run."""
    TRACKERS.add(name, cls)
