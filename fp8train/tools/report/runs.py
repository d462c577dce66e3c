"""A run folder as the report reads it, whether the run is going, stopped, diverged or done."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fp8train.config.changes import flatten
from fp8train.errors import UsageError, first_line
from fp8train.runs.journal import Entry, Journal
from fp8train.tools.report.events import History, read_history

MOST_RUNS = 200
COMPARISON = "comparison.json"
Curve = tuple[np.ndarray, np.ndarray]
"""Steps, and a value for each. NaN stands for one that was not finite."""


@dataclass
class Run:
    path: Path
    config: dict[str, Any]  # under dotted keys
    summary: dict[str, Any]
    loss: Curve
    val_loss: Curve
    history: History
    guard: list[Entry]
    samples: list[dict[str, Any]]

    @classmethod
    def read(cls, path: Path) -> "Run":
        config = _config(path)
        rows = [r for r in _objects(path / "metrics.jsonl") if type(r.get("step")) is int]
        return cls(
            path,
            config,
            read_object(path / "summary.json"),
            _curve(rows, "loss"),
            _curve(rows, "val_loss"),
            read_history(path / "tensorboard"),
            Journal(path).entries,
            list(_objects(path / "samples.jsonl")),
        )

    @property
    def status(self) -> str:
        return str(self.summary.get("status", "running, or killed"))


def find_runs(given: Sequence[str]) -> list[Path]:
    """Each path is a run folder, or holds some, as that of a sweep or a comparison does."""
    found = []
    for name in given:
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


def read_object(path: Path) -> dict[str, Any]:
    """A JSON file's object; empty if there is none."""
    with contextlib.suppress(FileNotFoundError, ValueError, RecursionError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def _config(run: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load((run / "config.yaml").read_bytes())
        if isinstance(values, dict) and {"run_dir", "rules", "precision"} <= values.keys():
            return flatten(values)
        cause = "its config.yaml is not a run's"
    except FileNotFoundError:
        cause = "it has no config.yaml"
    except (OSError, yaml.YAMLError, RecursionError) as error:
        cause = f"its config.yaml is unreadable: {first_line(error)}"
    raise UsageError(f"{run} is not a run folder: {cause}. Give a folder that train has written.")


def _objects(path: Path) -> Iterator[dict[str, Any]]:
    """A line that is none, such as a last one that was cut short, is left out."""
    if path.is_file():
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(row := json.loads(line), dict):
                    yield row


def _curve(rows: list[dict[str, Any]], key: str) -> Curve:
    def number(value: object) -> float:
        return value if isinstance(value, int | float) and abs(value) < 1e300 else math.nan

    points = sorted({row["step"]: number(row[key]) for row in rows if key in row}.items())
    steps, values = np.array(points, float).reshape(-1, 2).T
    return steps, values
