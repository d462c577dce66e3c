"""The shipped experiments, on their real data. `benchmarks/quality.py` runs them in full."""

import json
import re
from pathlib import Path

import pytest

from fp8train.parallel.devices import local_mesh
from fp8train.runs.settings import load_config
from fp8train.training.build import build_program
from fp8train.training.describe import parameter_count
from tests.helpers import read_summary, scalars


def test_shakespeare_has_nanogpts_split_and_budget(cli, reference_data):
    overrides = ["experiment=shakespeare", f"data.path={reference_data}/tinyshakespeare.txt"]
    (source,) = json.loads(cli("prepare", *overrides, "--json").out)["sources"]
    assert (source["tokens"], source["held_out_tokens"]) == (1_115_394 + 1, 111_540)
    config = load_config(overrides)
    assert config.steps * config.batch_size * config.seq_len <= 1_536_000
    assert config.eval.max_tokens >= source["held_out_tokens"]
    resolved = config.resolved(steps=config.steps, tokenizer_size=256)
    assert parameter_count(build_program(resolved, local_mesh((1, 1)))) <= 900_000


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["precision=scalify mesh=1x1", "precision=fp8 mesh=2x2"])
def test_mnist_learns_and_shows_both_accuracies(cli, reference_data, settings):
    command = ["train", "experiment=mnist", f"data.path={reference_data}/mnist", "run_dir=run"]
    outcome = cli(*command, "model.width=32", "steps=120", "batch_size=256", *settings.split())
    assert re.search(r"accuracy [78]\d\.\d\d% train, [78]\d\.\d\d% test", outcome.out)
    assert read_summary("run")["val_accuracy"] > 0.75
    tags = scalars(Path("run"))
    assert "scale/dense.2/input/layer_00" in tags
    assert "scale/dense.2/weight/layer_00" not in tags
