import json
import subprocess
import sys

import pytest

from tests.helpers import SMALL


def test_the_step_needs_neither_data_nor_tensorboard():
    script = """
import sys
from fp8train.cli.bench import run
run(sys.argv[1:])
assert not {"datasets", "tensorboard", "tensorboardX"} & sys.modules.keys()
"""
    arguments = [
        *SMALL,
        "model.layers=1",
        "precision=fp32",
        "data.path=missing",
        "--rounds=3",
        "--json",
    ]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    weights = 4 * 32 * 32 + 3 * 32 * 96 + 32 * 256
    assert report["flops"] == 8 * 16 * 6 * (weights + 32 * 16)
    bf16, fp32 = report["results"]
    assert (bf16["recipe"], bf16["time_ratio_to_bf16"], bf16["peak_share"]) == ("bf16", 1, None)
    assert fp32["tokens_per_second"] == pytest.approx(8 * 16 / fp32["median_seconds"])
    assert fp32["peak_bytes"] > 12 * weights


@pytest.mark.slow
def test_a_dense_layer_in_every_recipe_beside_flax(cli):
    outcome = cli("bench", "--dim", 32, "mesh=2x2", "--rounds", 1)
    for name in (
        "bf16 ",
        "fp32 ",
        "fp8 (emulated)",
        "scalify (emulated)",
        "Flax's FP8 op (emulated)",
    ):
        assert f"\n{name}" in outcome.out
    assert "says nothing of FP8's speed" in outcome.out


def test_bad_counts(cli):
    assert "--dim=0 cannot work" in cli("bench", "--dim", 0).err
    assert cli("bench", "--rounds", -1).code == 2
