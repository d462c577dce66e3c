import numpy as np
import pytest

from fp8train.tools.compare.suspects import remedy
from fp8train.tools.compare.verdict import judge
from fp8train.tools.report.findings import Standing
from fp8train.tracking.tensors import Tensor

TOLERANCE = 0.005


def sequential(gaps):
    for seeds in range(3, len(gaps) + 1):
        if (found := judge(gaps[:seeds], len(gaps), TOLERANCE)).verdict != "inconclusive":
            break
    return found


def test_three_seeds_give_the_textbook_interval():
    found = judge([0.001, 0.002, 0.003], 3, 0.0035)
    reach = 4.3027 * 0.001 / 3**0.5  # Student's t with two degrees of freedom, from a table
    assert found.interval == pytest.approx((0.002 - reach, 0.002 + reach), abs=1e-5)
    assert found.verdict == "inconclusive"
    assert found.seeds_needed == 5  # t = 3.0 at 4% with four degrees, and 3.0 / √5 < 1.5


def test_great_harm_is_worse_however_it_varies_and_rare_harm_is_not_safe():
    assert judge([0.62, 0.23, 0.45], 3, TOLERANCE).verdict == "worse"
    assert judge([0.0] * 99 + [0.9], 100, TOLERANCE).verdict == "inconclusive"


@pytest.mark.parametrize("most", [3, 6])
@pytest.mark.parametrize(("truth", "spread"), [(0.01, 0.03), (0.05, 0.03), (0.4, 0.1)])
def test_the_interval_covers_large_gaps_too(most, truth, spread):
    trials = np.random.default_rng(0).normal(truth, spread, (1000, most)).tolist()
    assert (
        np.mean([low <= truth <= high for low, high in (sequential(x).interval for x in trials)])
        > 0.93
    )


@pytest.mark.parametrize("most", [3, 6, 12])
@pytest.mark.parametrize("truth", [0.0, TOLERANCE, 0.008])
def test_the_interval_covers_the_truth_wherever_the_comparison_stops(most, truth):
    trials = np.random.default_rng(most).normal(truth, 0.002, (1000, most)).tolist()
    found = [sequential(gaps) for gaps in trials]
    covered = np.mean([x.interval[0] <= truth <= x.interval[1] for x in found])
    assert covered > 0.93  # 95%, less three standard errors
    if truth == TOLERANCE or most == 3:  # Elsewhere many stop early, with a wider interval.
        assert covered < 0.975
    wrong = {0.0: {"worse"}, TOLERANCE: {"safe", "worse"}, 0.008: {"safe"}}[truth]
    assert np.mean([x.verdict in wrong for x in found]) < 0.07


def test_a_gap_on_the_tolerance_needs_no_number_of_seeds():
    assert judge([0.004, 0.005, 0.006], 3, TOLERANCE).seeds_needed is None


@pytest.mark.parametrize(
    ("precision", "cause", "layers", "want"),
    [
        ({"recipe": "delayed", "margin": 18}, "underflow", 4, "precision.margin=0"),
        ({"recipe": "delayed", "margin": 0}, "overflow", 1, "precision=fp8_current"),
        ({"recipe": "current"}, "underflow", 4, "precision=fp8_block"),
        ({"recipe": "current"}, "underflow", 1, "[{layers:[0],sites:mlp.down,precision:bf16}]"),
        ({"recipe": "block"}, "underflow", 0, "[{layers:[0,-1],precision:bf16}]"),
    ],
)
def test_the_remedy_fits_the_fault(precision, cause, layers, want):
    tensors = [Tensor("mlp.down", "input", layer) for layer in range(4)]
    found = [Standing(tensor, cause, 0.5, 0.5, 2.5, 1) for tensor in tensors[:layers]]
    assert want in remedy(precision, found, tensors)
