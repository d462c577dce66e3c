"""The statistics: a t interval for the mean of paired gaps, looked at after each pair.

Each look may stop the comparison, so the 5% that the interval may miss is shared out among the
looks beforehand. By the union bound, all the intervals then hold at once, 95% of the time or more.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.special import stdtrit

FEWEST_SEEDS, MOST_SEEDS = 3, 100
CONFIDENCE = 0.95
_EARLY_RISK = 0.01  # for all looks but the last, together


@dataclass(frozen=True)
class Judgement:
    verdict: Literal["safe", "worse", "inconclusive"]
    gap: float
    interval: tuple[float, float]
    seeds_needed: int | None  # if inconclusive; None if not even 10,000 would do


def judge(gaps: Sequence[float], most: int, tolerance: float) -> Judgement:
    """The look after `gaps`, in a comparison that may use `most` seeds.

    >>> judge([0.001, 0.002, 0.0015], most=3, tolerance=0.005).verdict
    'safe'
    """
    gap, spread = statistics.fmean(gaps), statistics.stdev(gaps)
    reach = _reach(spread, len(gaps), most)
    interval = (gap - reach, gap + reach)
    if interval[1] < tolerance or interval[0] > tolerance:
        return Judgement("safe" if gap < tolerance else "worse", gap, interval, None)
    # Supposing that the mean and the spread stay as they are.
    enough = (n for n in range(len(gaps), 10_001) if _reach(spread, n, n) < abs(gap - tolerance))
    needed = next(enough, None) if len(gaps) == most else None
    return Judgement("inconclusive", gap, interval, needed)


def _reach(spread: float, seeds: int, most: int) -> float:
    early_looks = most - FEWEST_SEEDS
    last_risk = 1 - CONFIDENCE - _EARLY_RISK * bool(early_looks)
    risk = last_risk if seeds == most else _EARLY_RISK / early_looks
    return float(stdtrit(seeds - 1, 1 - risk / 2)) * spread / math.sqrt(seeds)
