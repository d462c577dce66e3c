"""The best checkpoint, and `eval.patience`. Only the validation losses are given."""

from pathlib import Path

import pytest

from fp8train.runs.checkpoint.store import list_checkpoints, locate
from fp8train.training.drivers.driver import Driver
from tests.helpers import curve, read_summary
from tests.inference.test_bad_input import refused
from tests.pretrained import read_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_programs")]

LOSSES = [5, 4, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 1, 6, 6]


@pytest.fixture
def train(cli, tiny, monkeypatch):
    def scored(driver, state):
        return {"val_loss": LOSSES[int(state.counters.step) - 1]}

    monkeypatch.setattr(Driver, "evaluate", scored)
    return lambda *more: cli(*tiny, "eval.every=1", "checkpoint.keep=2", "run_dir=run", *more)


def held():
    return list(list_checkpoints(Path("run")))


def test_the_best_is_kept_named_and_replaced(cli, train):
    outcome = train("steps=8")
    assert held() == [3, 6, 8] and read_summary("run")["best_step"] == 3
    assert "best val_loss was 2.5000, at step 3" in outcome.out and "--step best" in outcome.out
    assert locate("init_from", "run@best").name == "3"
    for name, source in enumerate(
        (["run", "--step", "3"], ["run", "--step", "best"], ["run@best"])
    ):
        assert cli("export", *source, "--out", name).code == 0
    assert read_tensors(Path("0")) == read_tensors(Path("1")) == read_tensors(Path("2"))
    assert "--step best" not in train("steps=10").out and held() == [8, 10]


def test_patience_ends_the_run_and_holds_over_a_resume(train):
    assert "ended at step 5" in train("steps=12", "eval.patience=2").out
    assert (read_summary("run")["status"], read_summary("run")["step"]) == ("finished", 5)
    assert "has finished its 5 steps" in train("steps=12", "eval.patience=2").out
    assert "optimizer.lr" in train("steps=12", "eval.patience=2", "optimizer.lr=1").err
    assert train("steps=12", "eval.patience=4").code == 0
    assert len(curve("run")) == 7 and 3 in held()


def test_without_scores_there_is_no_best(cli, tiny):
    assert cli(*tiny, "steps=2", "data.val_fraction=0", "run_dir=run").code == 0
    assert read_summary("run")["best_step"] is None
    refused(cli("export", "run@best", "--out", "out"), "no checkpoint with a validation loss")
