"""What a new run takes from its parent, and when a finished one is no longer the command's."""

import contextlib
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
import safetensors.numpy

from fp8train.config.stored import deciding
from fp8train.runs.settings import load_config
from tests.helpers import curve, run_command
from tests.pretrained import write_model
from tests.training.conftest import TINY

pytestmark = pytest.mark.usefixtures("shared_programs")


@pytest.fixture(scope="module")
def silent(tiny):
    return [x for x in tiny if not x.startswith("model.")]


@pytest.fixture(scope="module")
def parent(tiny, tmp_path_factory):
    run = tmp_path_factory.mktemp("parent") / "run"
    outcome = run_command(
        *tiny, "model.rope_theta=50", "model.z_loss=0.1", "steps=4", f"run_dir={run}"
    )
    assert outcome.code == 0, outcome.err
    return run


@pytest.fixture(scope="module")
def tuned_once(silent, tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("tuned")):
        write_model(Path("model"))
        assert run_command(*silent, "model.pretrained=model", "steps=2", "run_dir=run").code == 0
    return folder


@pytest.fixture
def tuned(cli, tuned_once):
    """A finished fine-tune of ./model, which is the test's to change."""
    shutil.copytree(tuned_once / "model", "model")
    return tuned_once / "run"


@pytest.mark.parametrize(
    ("key", "given"),
    [("init_from", []), ("branch_from", TINY[:2]), ("init_from", ["experiment=finetune"])],
)
def test_a_silent_command_has_its_parents_model(parent, key, given):
    config = load_config([f"{key}={parent}", *given])
    model = config.model
    assert (model.layers, model.width, model.rope_theta, model.z_loss) == (1, 16, 50, 0.1)
    assert (model.pretrained, config.data.tokenizer) == (None, "bytes")


def test_a_preset_leaves_the_parents_rope_and_a_file_of_the_users_does_not(cli, parent):
    Path("experiment").mkdir()
    Path("experiment/own.yaml").write_text("# @package _global_\nmodel: {rope_theta: 10000.0}")
    thetas = {"model=llama_1b": 50, "model.rope_theta=1e4": 10_000, "experiment=own": 10_000}
    for setting, theta in thetas.items():
        assert load_config([f"init_from={parent}", setting], ".").model.rope_theta == theta


@pytest.mark.slow
def test_a_branch_repeats_its_parent_and_then_needs_it_no_more(cli, silent, parent):
    shutil.copytree(parent, "parent")
    assert cli(*silent, "branch_from=parent@2", "steps=4", "run_dir=run").code == 0
    assert curve("run") == curve(parent)[2:]
    shutil.rmtree("parent")
    assert "has finished" in cli(*silent, "branch_from=parent@2", "steps=4", "run_dir=run").out
    assert cli(*silent, "steps=5", "run_dir=run").code == 0
    assert load_config(["run_dir=run"]).model.rope_theta == 50  # Its config.yaml has no parent now.


@pytest.mark.slow
def test_a_parent_that_has_gone_on_makes_another_run(cli, silent, done):
    child, later = [*silent, f"init_from={done}", "steps=1", "run_dir=child"], Path("later")
    (done / "checkpoints/6").rename(later)
    assert cli(*child).code == 0 and "has finished" in cli(*child).out
    later.rename(done / "checkpoints/6")
    outcome = cli(*child)
    assert outcome.code == 2 and f"those of {done}@4" in outcome.err
    assert "has finished" in cli(*child, f"init_from={done}@4").out


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["lora.rank=2"]])
def test_weights_that_have_changed_in_place_make_another_run(cli, silent, tuned, more):
    command = [*silent, *more, "model.pretrained=model", "steps=2", "run_dir=run"]
    if more:
        assert cli(*command).code == 0
    else:
        shutil.copytree(tuned, "run")
    assert "has finished" in cli(*command).out
    tensors = safetensors.numpy.load_file("model/model.safetensors")
    tensors["model.embed_tokens.weight"][7, 0] += 1
    safetensors.numpy.save_file(tensors, "model/model.safetensors")
    assert cli(*command).code == 2


@pytest.mark.slow
def test_a_child_has_its_parents_tokenizer_once_the_model_is_gone(cli, silent, tuned):
    shutil.copytree(tuned, "parent")
    shutil.rmtree("model")
    child = [*silent, "init_from=parent", "steps=2", "run_dir=child"]
    assert cli(*child).code == 0
    for name in ("tokenizer.json", "generation_config.json"):
        theirs, ours = (Path(run, "huggingface", name).read_text() for run in ("parent", "child"))
        assert ours == theirs
    shutil.rmtree("parent")
    assert "has finished" in cli(*child).out


def test_a_setting_counts_unless_it_is_declared_harmless():
    def of(*settings):
        return deciding(asdict(load_config(["model=tiny_moe", *settings])))

    plain = of()
    for setting in ("model.expert_capacity=2", "accumulate=2", "eval.patience=1", "data.fill=9"):
        assert of(setting) != plain
    assert of("model.remat=full", "log.every=3", "eval.every=3", "mesh=2x1") == plain
    assert deciding({"data": {"invented": 1}, "mesh": "1x1"}) == {"data.invented": 1}


@pytest.mark.slow
def test_a_child_that_fails_before_its_first_step_can_start_anew(cli, silent, parent, monkeypatch):
    child = [*silent, f"init_from={parent}", "precision=fp8_current", "steps=1", "run_dir=child"]
    with monkeypatch.context() as small:
        small.setattr(
            "fp8train.training.drivers.driver.prefetch", mock.Mock(side_effect=MemoryError)
        )
        assert cli(*child).code == 1
    assert cli(*child, "seq_len=8", "precision=fp32").code == 0
