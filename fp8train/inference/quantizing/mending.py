"""Measures a quantized export before it is written, and keeps its most harmful sites wide."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from fp8train.errors import UsageError, warn
from fp8train.inference.quantizing.calibration import calibrate
from fp8train.inference.quantizing.candidate import Candidate, Sites
from fp8train.inference.quantizing.harm import estimate_harm
from fp8train.inference.quantizing.losses import Shift
from fp8train.inference.quantizing.quantizer import Choice, InputScales, Quantizer
from fp8train.inference.quantizing.rows import ExportRows, RowSample

# Shares of the rows that a device scores. The harm's pass costs about four of the loss's.
_RANKED_ON, _SEARCHED_ON = 1 / 4, 1 / 2
_GUESSES = 3
_AIM, _NEAR = 0.95, 0.8  # shares of the limit: where a guess aims, and what is close enough


def choose(quantizer: Quantizer, rows: ExportRows, limit: float) -> tuple[Choice, RowSample]:
    """Calibrate, score and mend an export. Also returns the rows that its report is of."""
    candidate = Candidate(quantizer, max(len(rows.scored), 1))
    (narrow, scales, _), sample = quantizer.unmeasured(), rows.scored
    if sample and not math.isfinite(loss := candidate.losses(sample).mean):
        raise UsageError(f"the model's loss is {loss} before it is quantized. Use another step.")
    scales = scales or calibrate(candidate, rows.calibration)
    if not sample:
        return Choice(narrow, scales, {"loss": None}), sample

    unmended = _shift(candidate, scales, sample, narrow)
    if unmended.surely_above(limit):
        warn(
            f"quantizing raises the loss by {unmended.mean:.2%}, which is above --max-shift "
            f"{100 * limit:g}%. Looking for the sites that do the most harm."
        )
        narrow, sample = _mended(candidate, scales, rows, unmended, limit), rows.reported

    wide, served = candidate.losses(sample), candidate.losses(sample, narrow, scales)
    weights = wide if quantizer.as_trained else candidate.losses(sample, narrow)
    shift, dtype = Shift.between(wide, served), quantizer.form.name
    found = {"wide": wide.mean, f"{dtype}_weights": weights.mean, dtype: served.mean}
    found |= {"shift": shift.mean, "inputs_shift": served.mean / weights.mean - 1}
    found |= {"unmended_shift": unmended.mean, "max_shift": limit, "tokens": wide.tokens}
    return Choice(narrow, scales, {"loss": found | {"interval": [*shift[1:]]}}), sample


def _shift(candidate: Candidate, scales: InputScales, sample: RowSample, narrow: Sites) -> Shift:
    return Shift.between(candidate.losses(sample), candidate.losses(sample, narrow, scales))


def _mended(
    candidate: Candidate, scales: InputScales, rows: ExportRows, shift: Shift, limit: float
) -> Sites:
    """Return the sites that can stay quantized. Those that harm most for their size go first."""
    harm = estimate_harm(candidate, rows.tuning.thinned(_RANKED_ON))
    order = sorted(harm, key=lambda site: (-harm[site] / site.size, site))
    left = np.cumsum([0, *(harm[site] for site in reversed(order))])[::-1]

    def shift_on(sample: RowSample, count: int) -> Shift:
        return _shift(candidate, scales, sample, frozenset(order[count:]))

    count = 0
    # The reported rows take part only if they contradict what the others have shown.
    for sample in (rows.tuning.thinned(_SEARCHED_ON), rows.reported):
        count = fewest_wide(left, (count, shift.mean), limit, functools.partial(shift_on, sample))
        if not (shift := shift_on(rows.reported, count)).surely_above(limit):
            break
    if sample is rows.reported:
        warn(
            "the rows that are scored also helped to choose the wide sites, so the shift may be "
            "higher on other text. More data avoids that."
        )
    return frozenset(order[count:])


def fewest_wide(
    left: np.ndarray, start: tuple[int, float], limit: float, measure: Callable[[int], Shift]
) -> int:
    """Return about the fewest sites that bring the shift within `limit` if they stay wide.

    `left[n]` is the estimated harm that remains with n wide, and `measure(n)` gives the shift.
    `start` is a count that is too low, with its shift. Each guess takes the shift to be linear in
    the harm between the nearest counts on either side. If those all miss, it bisects.

    >>> left = np.array([10.0, 4, 2, 1, 0])
    >>> fewest_wide(left, (0, 0.1), 0.03, lambda n: Shift(*[left[n] / 100] * 3))
    2
    """
    (low, above), (high, within) = start, (len(left) - 1, 0.0)
    for guess in itertools.count():
        will_do = high < len(left) - 1 and (guess >= _GUESSES or within >= _NEAR * limit)
        if will_do or high - low <= 1:
            break
        count = (low + high) // 2
        if guess < _GUESSES:
            share = (_AIM * limit - within) / (above - within)
            allowed = left[high] + share * (left[low] - left[high])
            count = min(max(int(np.argmax(left <= allowed)), low + 1), high - 1)
        if (shift := measure(count).mean) <= limit:
            high, within = count, shift
        else:
            low, above = count, shift
    return high
