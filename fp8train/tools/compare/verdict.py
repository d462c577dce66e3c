"""The statistics: a t interval for the mean of paired gaps, looked at after each pair.

Each look may stop the comparison, so the 5% that the interval may miss is shared out among the
looks beforehand. By the union bound, all the intervals then hold at once, 95% of the time or more.

Great harm varies in proportion to its size: a crippled recipe costs 20% with one seed, and 60% with
the next. So the interval is taken on the scale asinh(gap / 5%), which is linear for small gaps and
logarithmic for large ones.
"""

import bisect
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.special import stdtrit

FEWEST_SEEDS, MOST_SEEDS = 3, 100
CONFIDENCE = 0.95
_EARLY_RISK = 0.01  # for all looks but the last, together
_KNEE = 0.05


@dataclass(frozen=True)
class Judgement:
    """A comparison's verdict, with the mean gap and its confidence interval."""

    verdict: Literal["safe", "worse", "inconclusive"]
    gap: float
    interval: tuple[float, float]
    seeds_needed: int | None  # if inconclusive; None if not even 10,000 would do


def judge(gaps: Sequence[float], most: int, tolerance: float) -> Judgement:
    """Judge the paired `gaps` so far against `tolerance`, in a comparison of up to `most` seeds.

    >>> judge([0.001, 0.002, 0.0015], most=3, tolerance=0.005).verdict
    'safe'
    """
    gap, scaled = statistics.fmean(gaps), [math.asinh(each / _KNEE) for each in gaps]
    centre, spread = statistics.fmean(scaled), statistics.stdev(scaled)
    reach = _reach(spread, len(gaps), most)
    low, high = (_KNEE * math.sinh(min(max(centre + x, -30), 30)) for x in (-reach, reach))
    interval = (min(low, gap), max(high, gap))  # One disaster among many ties is not safe.
    if interval[1] < tolerance or interval[0] > tolerance:
        return Judgement("safe" if gap < tolerance else "worse", gap, interval, None)
    # Supposing that the centre and the spread stay as they are.
    room = abs(centre - math.asinh(tolerance / _KNEE))
    counts = range(len(gaps) + 1, 10_001) if len(gaps) == most else range(0)
    first = bisect.bisect_left(counts, True, key=lambda n: _reach(spread, n, n) < room)
    needed = counts[first] if first < len(counts) else None
    return Judgement("inconclusive", gap, interval, needed)


def _reach(spread: float, seeds: int, most: int) -> float:
    """Return half the width of the interval after so many `seeds`."""
    early_looks = most - FEWEST_SEEDS
    last_risk = 1 - CONFIDENCE - _EARLY_RISK * bool(early_looks)
    risk = last_risk if seeds == most else _EARLY_RISK / early_looks
    return float(stdtrit(seeds - 1, 1 - risk / 2)) * spread / math.sqrt(seeds)
