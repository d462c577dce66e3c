import subprocess
import sys

import numpy as np
import pytest
import scipy.stats

from benchmarks.gaps import a_thread_on_each_core, interval, pairs, table, tables
from benchmarks.gradient_error import figures


def test_the_interval_is_students_and_each_gap_is_of_its_own_pair():
    gaps = [0.01, 0.03, -0.005]
    assert interval(gaps) == pytest.approx(
        tuple(scipy.stats.ttest_1samp(gaps, 0).confidence_interval())
    )
    rows = list(table({"bf16": [2.0, 1.0, 3.0], "fp8": [2.02, 1.03]}))
    assert rows[-1] == "| `fp8` | 2.0200, 1.0300 | +2.00% | -10.71% to +14.71% |"


def test_an_ablation_is_paired_with_nvfp4():
    rows = list(tables({"bf16": [1.0], "nvfp4": [2.0], "nvfp4 precision.hadamard=false": [2.2]}))
    assert rows[3] == "| `nvfp4` | 2.0000 | +100.00% |  |" and rows[4] == ""
    assert rows[-1] == "| `nvfp4 precision.hadamard=false` | 2.2000 | +10.00% |  |"


def test_each_run_has_its_baseline_before_it():
    runs = pairs(["nvfp4", "fp8"])
    assert len(runs) == len(set(runs)) == 10 + 10 + 5 + 4 * 5
    for at, (name, seed) in enumerate(runs):
        assert ("nvfp4" if " " in name else "bf16", seed) in runs[: at + 1]
    assert pairs(["mxfp8"]) == [(name, seed) for seed in range(5) for name in ("bf16", "mxfp8")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins a thread")
def test_each_run_sees_one_core():
    ask = [sys.executable, "-c", "import os; print(len(os.sched_getaffinity(0)))"]
    with a_thread_on_each_core() as pool:
        assert set(map(int, pool.map(subprocess.check_output, [ask] * 4))) == {1}


def test_a_gradients_noise_leaves_the_sum_and_its_bias_stays():
    exact = [{"w": np.array([3.0, 4.0])}] * 2
    noisy = [{"w": np.array([3.0, 4.0 + error])} for error in (1, -1)]
    shrunk = [{"w": 0.9 * step["w"]} for step in exact]
    assert figures(noisy, exact) == pytest.approx([0.2, 0, 1])
    assert figures(shrunk, exact) == pytest.approx([0.1, 0.1, 0.9])
