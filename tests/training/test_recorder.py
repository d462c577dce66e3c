import contextlib

import numpy as np
import pytest

from fp8train.training.recorder import Recorder
from fp8train.training.step import Metrics
from tests.helpers import read_metrics, scalars, small_program


def log_a_step(run, *overrides):
    program = small_program("model.layers=1", "mesh=2x2", "model.remat=full", *overrides)
    metrics = Metrics(*np.zeros(len(Metrics._fields) - 2), others={})
    with contextlib.closing(Recorder(run, program, 0)) as recorder:
        recorder.completed(1, metrics)
        recorder.log(metrics, {}, {}, {})
    return read_metrics(run)[0]


def test_the_share_of_the_peak_counts_the_models_flops_alone(tmp_path, capsys):
    row = log_a_step(tmp_path, "hardware.name=cpu", "hardware.bf16_tflops=0.5")
    flops = 8 * 16 * 6 * (4 * 32 * 32 + 3 * 32 * 96 + 32 * 256 + 32 * 16)
    assert row["peak_share"] == pytest.approx(flops / row["step_seconds"] / (4 * 0.5e12))
    assert scalars(tmp_path)["train/peak_share"][0].value == pytest.approx(row["peak_share"])
    assert f"{row['peak_share']:.1%} of peak" in capsys.readouterr().out


def test_no_share_is_logged_of_a_card_that_is_not_in_use(tmp_path):
    assert "peak_share" not in log_a_step(tmp_path, "hardware=h100")
