import json
import shutil
from pathlib import Path

import pytest

import fp8train
from fp8train.runs.settings import load_config
from fp8train.tools.compare.pairs import Baseline, Comparison
from tests.helpers import SMALL, read_metrics, read_summary, run_command, snapshot


@pytest.fixture(scope="module")
def command(corpus):
    run = [*SMALL, "model.layers=1", "steps=60", "log.every=5", "optimizer.lr=0.003", "mesh=1x1"]
    return ["compare", *run, f"data.path={corpus}", "--json"]


@pytest.fixture(scope="module")
def crippled(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    arguments = [*command, "precision.margin=18", "guard.action=recover", "--seeds=3"]
    outcome = run_command(*arguments, f"run_dir={folder}")
    assert outcome.code == 1, outcome.err
    return arguments, folder, json.loads(outcome.out)


@pytest.mark.slow
def test_a_crippled_recipe_is_worse_and_its_tensors_are_named(crippled):
    _, folder, result = crippled
    assert (result["verdict"], result["seeds"]) == ("worse", 3)
    losses = [
        [read_summary(folder / f"{arm}_seed{seed}")["val_loss"] for arm in ("baseline", "recipe")]
        for seed in range(3)
    ]
    assert result["gap"] == pytest.approx(sum(b / a - 1 for a, b in losses) / 3)
    assert 0.005 < result["interval"][0] < result["gap"] < result["interval"][1]
    assert 0 < result["seed_noise"] < result["gap"]
    named = {(suspect["tensor"], suspect["cause"]) for suspect in result["suspects"]}
    assert ("mlp.gate_up/input/layer_00", "underflow") in named
    assert result["override"] == "precision.margin=0"
    assert "Verdict: worse" in Path(result["report"]).read_text()


@pytest.mark.slow
def test_the_guard_only_watches(crippled):
    journal = (crippled[1] / "recipe_seed0/guard.jsonl").read_text().splitlines()
    assert {json.loads(line)["action"] for line in journal} == {"warned"}


@pytest.mark.slow
def test_an_interrupted_comparison_resumes_and_another_is_refused(cli, crippled, tmp_path):
    arguments, folder, result = crippled
    copy = shutil.copytree(folder, tmp_path / "copy")
    shutil.rmtree(copy / "baseline_seed2")
    kept = snapshot(copy / "recipe_seed2")
    again = json.loads(cli(*arguments, f"run_dir={copy}").out)
    assert again | {"report": None} == result | {"report": None}
    assert snapshot(copy / "recipe_seed2") == kept

    kept = snapshot(copy)
    other = [x.replace("margin=18", "margin=2") for x in arguments]
    refused = cli(*other, f"run_dir={copy}")
    assert (refused.code, "precision.margin: 18 -> 2" in refused.err) == (2, True)
    assert snapshot(copy) == kept
    assert cli("report", copy, "--out", "again.html").code == 0
    assert Path("again.html").read_text().count("Verdict: worse") == 1


@pytest.mark.slow
def test_bf16_is_safe_against_fp32_on_the_same_weights_and_batches(command, crippled, tmp_path):
    overrides = [*command[1:-1], "precision=bf16"]
    Comparison(
        tmp_path, load_config(overrides), Baseline(load_config(["precision=fp32"]).precision)
    )
    for seed in range(3):  # The other comparison's baseline is this one's recipe.
        shutil.copytree(crippled[1] / f"baseline_seed{seed}", tmp_path / f"recipe_seed{seed}")
    result = fp8train.compare(*overrides, baseline="fp32", seeds=3, run_dir=tmp_path)
    assert (result["verdict"], result["suspects"]) == ("safe", [])
    own = ["precision=bf16", "--baseline=fp32", "--seeds=3", f"run_dir={tmp_path}"]
    printed = run_command(*command, *own)
    assert (printed.code, json.loads(printed.out)) == (0, result)
    first = {run.name: read_metrics(run)[0]["loss"] for run in tmp_path.glob("*_seed*")}
    partner, stranger = (abs(first["recipe_seed0"] - first[f"baseline_seed{n}"]) for n in (0, 1))
    assert 0 < 10 * partner < stranger


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--seeds=2"], "fewer than three seeds"),
        (["--tolerance=half"], "is no share"),
        (["--baseline=bf61"], "precision=bf61 is not known"),
        (["precision=bf16"], "the same recipe"),
        (["data.val_fraction=0"], "no validation loss"),
    ],
)
def test_bad_input_is_refused_before_any_run(cli, command, arguments, cause):
    outcome = cli(*command, *arguments)
    assert (outcome.code, outcome.out, cause in outcome.err) == (2, "", True)
    assert not Path("runs").exists()
