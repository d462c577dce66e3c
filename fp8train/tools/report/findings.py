"""Analyses runs for the report: the worst tensors, the pairs, and the settings that differ."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fp8train.config.schema import GuardConfig
from fp8train.tools.report.events import SHARES
from fp8train.tools.report.runs import Curve, LoggedRun
from fp8train.tracking.tensors import Tensor


class Standing(NamedTuple):
    """How much one tensor overflowed, or underflowed, over a run."""

    tensor: Tensor
    cause: str
    mean: float  # of the share, over the logged steps
    worst: float
    severity: float  # the mean, divided by the guard's limit
    since: int | None  # the first logged step beyond that limit
    expert: int | None = None  # the expert that causes most of it, in a layer of experts

    @property
    def name(self) -> str:
        return str(self.tensor._replace(expert=self.expert))


def standings(run: LoggedRun) -> list[Standing]:
    """Return a `Standing` for each tensor that overflowed or underflowed, the worst first."""
    history, found = run.history, []
    for cause in SHARES:
        columns = (history.tensors, history.shares[cause].T, history.experts[cause].T)
        limit = run.config.get(f"guard.{cause}") or getattr(GuardConfig, cause)
        for tensor, own, experts in zip(*columns, strict=True):
            if (own > 0).any():
                mean, most = float(np.nanmean(own)), float(np.nanmax(own))
                since = min(history.steps[own > limit].tolist(), default=None)
                expert = _blamed(own, experts)
                found.append(Standing(tensor, cause, mean, most, mean / limit, since, expert))
    return sorted(found, key=lambda standing: -standing.severity)


def _blamed(shares: np.ndarray, experts: np.ndarray) -> int | None:
    """Return the expert whose shares sum highest, over the steps at which it was the worst."""
    named = np.isfinite(experts + shares)
    known, which = np.unique(experts[named], return_inverse=True)
    return int(known[np.bincount(which, shares[named]).argmax()]) if named.any() else None


def pairs(runs: Sequence[LoggedRun]) -> list[tuple[LoggedRun, LoggedRun]]:
    """Return (baseline, run) pairs. A run's baseline is the first run with the same seed."""
    first: dict[str, LoggedRun] = {}
    found = [(first.setdefault(str(run.config.get("seed")), run), run) for run in runs]
    return [(baseline, run) for baseline, run in found if baseline is not run]


def gap(baseline: Curve, other: Curve) -> Curve:
    """Return the relative gap of `other` over `baseline`, at the steps that both have."""
    steps, here, there = np.intersect1d(baseline[0], other[0], return_indices=True)
    with np.errstate(all="ignore"):
        return steps, (other[1][there] - baseline[1][here]) / np.abs(baseline[1][here])


def arms(runs: Sequence[LoggedRun]) -> list[int]:
    """Number the runs by their settings: those that differ only in the seed share a number."""
    known: dict[str, int] = {}
    settings = (str(run.config | {"seed": None, "run_dir": None}) for run in runs)
    return [known.setdefault(own, len(known)) for own in settings]


def differences(runs: Sequence[LoggedRun]) -> dict[str, list[Any]]:
    """Map each setting that differs between the runs to each run's value."""
    keys = dict.fromkeys(key for run in runs for key in run.config if key != "run_dir")
    values = {key: [run.config.get(key) for run in runs] for key in keys}
    return {key: own for key, own in values.items() if any(x != own[0] for x in own)}
