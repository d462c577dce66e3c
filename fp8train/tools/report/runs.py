"""Reads a run folder for the report, whether the run is going, stopped, diverged or done."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.config.changes import flatten
from fp8train.errors import UsageError
from fp8train.files import read_object, read_steps
from fp8train.runs.folder import read_config
from fp8train.runs.journal import Journal
from fp8train.runs.mirror.copies import fetch_logs
from fp8train.stores.urls import check_place, in_store
from fp8train.tools.report.events import History

MOST_RUNS = 200
COMPARISON = "comparison.json"
OBJECTIVES_OWN = {
    "reward": "Reward",
    "val_reward": "Held-out reward",
    "sampler_kl": "The sampler's mismatch",
    "answer_tokens": "Tokens in an answer",
    "reward_accuracy": "Share of pairs in the right order",
    "val_reward_accuracy": "The same, held out",
}
"""Metrics that only some objectives have, with their charts' titles. They are drawn in pairs."""
Curve = tuple[np.ndarray, np.ndarray]
"""Steps, and a value for each. NaN stands for one that was not finite."""


class LoggedRun:
    """All that the report shows of one run."""

    def __init__(self, path: Path) -> None:
        self.path, self.config = path, flatten(read_config(path))  # under dotted keys
        self.summary = read_object(path / "summary.json")
        self.status = str(self.summary.get("status", "running, or killed"))
        rows = list(read_steps(path / "metrics.jsonl"))
        self.loss, self.val_loss = _curve(rows, "loss"), _curve(rows, "val_loss")
        self.curves = {key: _curve(rows, key) for key in OBJECTIVES_OWN}
        steps, rewards = self.curves["reward"]
        self.judged = (steps, -rewards) if len(steps) else self.loss  # GRPO's own loss lies near 0.
        self.spent = _spent(rows)  # the "tokens" and the "seconds" up to each logged step
        self.dropped = float(np.nansum(_curve(rows, "dropped_tokens")[1]))  # past experts' capacity
        self.history = History(path / "tensorboard")
        self.guard = Journal(path).entries
        self.samples = list(read_steps(path / "samples.jsonl"))


def find_runs(given: Sequence[str]) -> list[Path]:
    """Return the run folders at these paths. A sweep's or a comparison's folder holds several."""
    found = []
    for name in given:
        check_place("RUN", name)
        if in_store(name):
            found += fetch_logs(name)
            continue
        path = Path(name).expanduser().absolute()
        if not path.is_dir():
            raise UsageError(f"{name} is not a folder. Give a run folder, such as one in runs/.")
        inside = sorted(path.glob("*/config.yaml"), key=lambda p: (len(p.parent.name), p))
        if (path / COMPARISON).exists():  # Each baseline comes before its partner.
            inside.sort(key=lambda p: not p.parent.name.startswith("baseline"))
        own = (path / "config.yaml").exists() or not inside
        found += [path] if own else [config.parent for config in inside]
    if len(found) > MOST_RUNS:
        raise UsageError(f"these are {len(found)} runs. A report takes up to {MOST_RUNS}.")
    return list(dict.fromkeys(found))


def _spent(rows: list[dict[str, Any]]) -> dict[str, Curve]:
    """Add up the tokens and seconds from each row's own speed, since a resume may change it."""
    both = [row for row in rows if "step_seconds" in row and "tokens_per_second" in row]
    (steps, pace), (_, speed) = _curve(both, "step_seconds"), _curve(both, "tokens_per_second")
    seconds = np.diff(steps, prepend=0) * pace
    return {
        "tokens": (steps, np.nancumsum(seconds * speed)),
        "seconds": (steps, np.nancumsum(seconds)),
    }


def _curve(rows: list[dict[str, Any]], key: str) -> Curve:
    def number(value: object) -> float:
        return value if isinstance(value, int | float) and abs(value) < 1e300 else math.nan

    points = sorted({row["step"]: number(row[key]) for row in rows if key in row}.items())
    steps, values = np.array(points, float).reshape(-1, 2).T
    return steps, values
