import pytest
import scipy.stats

from benchmarks.gaps import interval, table


def test_the_interval_is_students_and_each_gap_is_of_its_own_pair():
    gaps = [0.01, 0.03, -0.005]
    assert interval(gaps) == pytest.approx(
        tuple(scipy.stats.ttest_1samp(gaps, 0).confidence_interval())
    )
    rows = list(table({"bf16": [2.0, 1.0, 3.0], "fp8": [2.02, 1.03]}))
    assert rows[-1] == "| `fp8` | 2.0200, 1.0300 | +2.00% | -10.71% to +14.71% |"
