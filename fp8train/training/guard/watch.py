"""Tells trouble from noise, in each step's loss and tensor statistics. It runs on the host."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fp8train.config.schema import GuardConfig
from fp8train.tracking.tensors import CAUSES, Suspect, Tensor

SPIKE_STEPS = 5
NOT_FINITE_STEPS = 3
_MEMORY = 20  # steps in the loss's running mean


@dataclass(frozen=True)
class Trouble:
    """A lasting fault in the loss or in the tensors' ranges, with its onset and its suspects."""

    step: int  # at which it was beyond doubt
    since: int
    loss: Literal["spike", "not finite"] | None  # None if the loss shows nothing yet
    suspects: tuple[Suspect, ...]  # the earliest first


@dataclass(frozen=True)
class Trend:
    """The running mean and noise of the loss. It learns from ordinary steps alone."""

    count: int = 0
    mean: float = 0.0
    lowest: float = math.inf  # of the mean, so that a slow climb is caught too
    last: float = 0.0
    variance: float = 0.0  # from the differences of neighbours, which a falling loss hardly moves

    def is_spike(self, loss: float) -> bool:
        usual = min(self.mean, self.lowest)
        return self.count > 0 and loss > usual + max(6 * self.variance**0.5, 0.3 * usual + 0.1)

    def after(self, loss: float) -> "Trend":
        if not math.isfinite(loss) or self.is_spike(loss):
            return self
        if not self.count:
            return replace(self, count=1, mean=loss, last=loss)
        mean = self.mean + (loss - self.mean) / min(self.count + 1, _MEMORY)
        # Rises alone measure the noise: the first steps' steep fall would hide any spike.
        rise = max(loss - self.last, 0)
        variance = self.variance + (rise**2 - self.variance) / min(self.count, 5 * _MEMORY)
        lowest = min(self.lowest, mean) if self.count >= _MEMORY else math.inf
        return Trend(self.count + 1, mean, lowest, loss, variance)


class _Bouts:
    """Counters that rise on a bad step and fall on a good one, so that trouble may flicker."""

    def __init__(self, *shape: int) -> None:
        self.level = np.zeros(shape, int)
        self.first = np.zeros(shape, int)  # the first bad step of the latest bout
        self.last = np.full(shape, -(2**31))

    def count(self, step: int, bad: np.ndarray, limit: int, weight: int = 1) -> None:
        if bad.any() or self.level.any():
            self.first[bad & (self.level == 0)] = step
            self.last[bad] = step
            self.level = np.clip(self.level + np.where(bad, weight, -weight), 0, limit)

    def recent(self, step: int) -> np.ndarray:
        """Return a mask of the bouts that still go on, or had a bad step at `step` or later."""
        return (self.level > 0) | (self.last >= step)


class Watch:
    """Follows each step's loss and tensor statistics, and reports trouble that lasts."""

    def __init__(
        self, config: GuardConfig, tensors: list[Tensor], trend: Trend, max_skipped: int
    ) -> None:
        self.trend = trend
        self._tensors, self._patience = tensors, config.patience
        self._limits = np.array([config.overflow, config.underflow, 0])
        self._loss_patience = np.array([SPIKE_STEPS, min(NOT_FINITE_STEPS, max_skipped)])
        self._loss = _Bouts(2)
        self._range = _Bouts(len(tensors), len(CAUSES))
        self._shares = np.zeros(self._range.level.shape)  # the worst of each latest bout
        self._muted = np.zeros(self._range.level.shape, bool)
        self._amid = False  # whether the loss is in trouble that has been reported

    def see_loss(self, step: int, loss: float, skipped: bool) -> None:
        bad = np.array([not skipped and self.trend.is_spike(loss), skipped])
        self._loss.count(step, bad, max(self._patience, SPIKE_STEPS))
        self.trend = self.trend if skipped else self.trend.after(loss)

    def see_tensors(self, step: int, health: np.ndarray, steps: int = 1) -> None:
        """Take in the tensors' statistics.

        `health` has a row for each tensor, and stands for the last `steps` steps.
        """
        bad = health > self._limits
        going = np.where(self._range.level > 0, self._shares, 0)
        self._shares = np.where(bad, np.maximum(going, health), self._shares)
        self._range.count(step, bad, self._patience, min(steps, -(-self._patience // 3)))

    @property
    def loss_is_troubled(self) -> bool:
        return bool((self._loss.level >= self._loss_patience).any())

    def trouble(self, step: int) -> Trouble | None:
        """Return the trouble that has lasted long enough, or None. Each is reported only once."""
        lasting = (self._range.level >= self._patience) & ~self._muted
        if self._amid:
            self._amid = bool(self._loss.level.any() or lasting.any())
            return None
        if not (lasting.any() or self.loss_is_troubled):
            return None
        settled = self._range.level > self._patience // 2
        hit = self._loss.recent(self._range.first[lasting].min(initial=step))
        if not hit.any():
            suspects = self._suspects(settled & ~self._muted)
            self._muted |= settled
            return Trouble(step, suspects[0].since, None, suspects)
        self._amid = True
        since = int(self._loss.first[hit].min())
        near = self._range.recent(since - self._patience)
        suspects = self._suspects(settled if settled.any() else self._earliest(near))
        since = min([since, *(suspect.since for suspect in suspects)])
        return Trouble(step, since, "not finite" if hit[1] else "spike", suspects)

    def calm_until(self, step: int) -> int:
        """Return the last step that no future trouble can be traced back to."""
        then = step - 2 * self._patience
        onsets = (b.first[b.recent(then)].min(initial=step + 1) for b in (self._loss, self._range))
        return int(min(onsets)) - 1

    def mute(self, suspects: list[Suspect]) -> None:
        for suspect in suspects:
            if suspect.tensor in self._tensors:
                self._muted[self._tensors.index(suspect.tensor), CAUSES.index(suspect.cause)] = True

    def _earliest(self, among: np.ndarray) -> np.ndarray:
        """Narrow the mask `among` to the tensors that went bad first.

        A bad value spreads within its step: up through the layers, and then back down.
        """
        if not among.any():
            return among
        depth = 1 + max(tensor.layer for tensor in self._tensors)
        order = [2 * depth - t.layer if t.role == "gradient" else t.layer for t in self._tensors]
        time = self._range.first * 3 * depth + np.array(order)[:, None]
        return among & (time == time[among].min())

    def _suspects(self, chosen: np.ndarray) -> tuple[Suspect, ...]:
        shares, first = self._shares, self._range.first
        found = (
            Suspect(self._tensors[i], CAUSES[j], float(shares[i, j]), int(first[i, j]))
            for i, j in np.argwhere(chosen)
        )
        return tuple(sorted(found, key=lambda suspect: (suspect.since, -suspect.share)))
