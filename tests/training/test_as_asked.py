"""A run's results are those of the command that exits 0 on it."""

import json
import math
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
import yaml

from fp8train.config.stored import config_today, identity_today
from fp8train.data.dataset import Fork
from fp8train.precision.recipe import build_recipe
from fp8train.runs.checkpoint.manifest import Progress, read_manifest, read_progress
from fp8train.runs.checkpoint.restore import same_recipe
from fp8train.runs.length import last_step
from fp8train.runs.settings import load_config
from tests.helpers import read_metrics, read_summary, scalars, snapshot

pytestmark = pytest.mark.usefixtures("shared_programs")


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("optimizer.lr=0.5", "-> 0.5"),
        ("optimizer.name=sgd", "optimizer.name: adamw -> sgd"),
        ("precision=bf16", "precision.dtype: float32 -> bfloat16"),
        ("model.z_loss=0.1", "model.z_loss: 0.0 -> 0.1"),
        ("batch_size=8", "batch_size: 4 -> 8"),
        ("init_from=elsewhere", "init_from: null -> elsewhere"),
        ("eval.max_tokens=16", "eval.max_tokens: 1048576 -> 16"),
        ("guard.action=recover", "guard.action"),
    ],
)
def test_a_finished_run_refuses_what_would_change_its_result(cli, tiny, done, change, shown):
    if change.startswith("batch"):  # as after a kill between the last save and the summary
        (done / "summary.json").unlink()
    before = snapshot(done)
    outcome = cli(*tiny, "steps=6", f"run_dir={done}", change)
    assert outcome.code == 2 and shown in outcome.err
    assert outcome.err.count("\n  ") == 1 or "guard" in change
    assert snapshot(done) == before


@pytest.mark.slow
def test_the_z_loss_is_trained_on_and_logged_apart(cli, tiny, original):
    assert cli(*tiny, "steps=6", "run_dir=run", "model.z_loss=0.5", "accumulate=2").code == 0
    ours, plain = read_metrics("run"), read_metrics(original)
    assert ours[0]["loss"] == pytest.approx(plain[0]["loss"], rel=1e-6)
    assert ours[0]["z_loss"] == pytest.approx(0.5 * math.log(256) ** 2, rel=0.01)
    assert ours[-1]["z_loss"] < ours[0]["z_loss"] and ours[-1]["loss"] != plain[-1]["loss"]
    assert len(scalars(Path("run"))["train/z_loss"]) == 6 and "z_loss" not in plain[0]


def test_it_is_done_whatever_else_differs(cli, tiny, done, corpus):
    moved = shutil.copy(corpus, "moved.txt")
    others = ["mesh=2x1", "rules=dp", "accumulate=2", "model.remat=full", "log.every=3"]
    others += ["timeout.step=9", "checkpoint.keep=1", "eval.every=2", "guard.action=stop"]
    before = snapshot(done)
    outcome = cli(*tiny, "tokens=400", f"run_dir={done}", f"data.path={moved}", *others)
    assert (outcome.code, outcome.err) == (0, "") and "has finished its 6 steps" in outcome.out
    assert snapshot(done) == before


@pytest.mark.slow
def test_first_weights_and_held_out_data_are_told_apart_by_content(cli, tiny, original, done):
    for name in "ab":
        Path(f"{name}.txt").write_text(f"held out, {name}. " * 9)
    command = [*tiny, "run_dir=run", "data.val_path=a.txt", "steps=2"]
    assert cli(*command, f"init_from={original}@4").code == 0
    assert "has finished" in cli(*command, f"init_from={done}@4").out
    assert "init_from: " in cli(*command, f"init_from={original}@2").err
    assert f"init_from: {original}@4 -> null" in cli(*command).err
    assert "held-out data" in cli(*command, f"init_from={done}@4", "data.val_path=b.txt").err
    assert "began from other weights" in cli(*command, f"init_from={done}@2", "steps=6").err
    assert cli(*command, "steps=3").code == 0


@pytest.mark.slow
def test_a_sweep_gives_each_job_a_folder_and_exits_2_with_other_values(cli, tiny):
    sweep = [*tiny, "-m", "run_dir=sweep"]
    assert cli(*sweep, "epochs=0.004,0.007").code == 0  # of 1,237 rows
    assert [read_summary(f"sweep/{job}")["step"] for job in (0, 1)] == [1, 2]
    shutil.copytree("sweep/1", "sweep/0", dirs_exist_ok=True)
    outcome = cli(*sweep, "epochs=0.007", "optimizer.lr=3e-3,0.3")
    assert outcome.code == 2 and "optimizer.lr: 0.003 -> 0.3" in outcome.err
    assert outcome.out.count("has finished") == 1


@pytest.mark.parametrize(
    ("settings", "progress", "steps"),
    [
        ("tokens=100e9 batch_size=512 seq_len=8192", Progress(0, {"a": 0}), 23_841),
        ("tokens=5 batch_size=4 seq_len=16", Progress(0, {"a": 0}), 1),
        ("tokens=5 batch_size=4 seq_len=16", Progress(1, {"a": 4}), 1),
        ("tokens=1600 batch_size=4 seq_len=16", Progress(5, {"a": 30, "b": 10}), 5 + 15),
        ("tokens=1600 batch_size=4 seq_len=16", Progress(5, {"a": 0}, fork=Fork({}, {}, 640)), 20),
        ("epochs=1 batch_size=8", Progress(0, {"a": 0}), 12),
        ("epochs=1 batch_size=2", Progress(6, {"a": 48}), 6 + 26),
        ("epochs=0.5 batch_size=8", Progress(9, {"a": 72}), 6),
        ("steps=7 batch_size=2", Progress(6, {"a": 48}), 7),
    ],
)
def test_the_length_is_counted_in_rows(settings, progress, steps):
    assert last_step(load_config(settings.split()), 100, progress) == steps


def test_a_budget_holds_across_a_change_of_batch(cli, tiny, halfway):
    command = [*tiny, f"run_dir={halfway}", "epochs=0.0259"]  # 32 of the 1,237 rows
    with mock.patch(
        "fp8train.training.start.rebuilt"
    ) as rebuilt:  # Its length is known beforehand.
        assert cli(*command, "batch_size=8").code == 0 and not rebuilt.called
    assert read_progress(halfway / "checkpoints/6").rows == {"data": 32}
    assert read_summary(halfway)["tokens"] == 32 * 16
    assert "batch_size: 8 -> 2" in cli(*command, "batch_size=2").err
    assert "after 512 tokens, past tokens=64" in cli(*tiny, f"run_dir={halfway}", "tokens=64").err


def test_a_key_that_an_earlier_release_lacked_is_no_change(cli, tiny, done):
    """Each of these has a default that is not "off"."""
    stored = yaml.safe_load((done / "config.yaml").read_text())
    today = config_today(stored | {"guard": {"action": "warn"}})  # as that release had it
    del stored["guard"], stored["optimizer"]["eps"], stored["model"]["norm_eps"], stored["seed"]
    assert config_today(stored) == today
    (done / "config.yaml").write_text(yaml.safe_dump(stored))
    outcome = cli(*tiny, "steps=6", f"run_dir={done}")
    assert (outcome.code, outcome.err) == (0, "")

    identity = read_manifest(done / "checkpoints/6").identity
    older = identity | {"model": {k: v for k, v in identity["model"].items() if k != "norm_eps"}}
    assert json.loads(json.dumps(identity_today(older))) == identity
    fp8 = asdict(load_config([]))["precision"]
    assert same_recipe({"recipe": "delayed"}, build_recipe(fp8))
    assert not same_recipe(fp8 | {"margin": 1}, build_recipe(fp8))
