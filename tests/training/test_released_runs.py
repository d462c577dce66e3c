"""Run folders as commit 82cefe9 wrote them. Never regenerate these: users hold their like."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from fp8train.parallel.devices import local_mesh
from fp8train.runs.checkpoint.items import Survey, stored_shapes, stored_slots
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.checkpoint.restore import load
from fp8train.runs.settings import load_config
from fp8train.training.build import build_program
from tests.helpers import ROOT, curve, read_metrics, read_summary, snapshot


@pytest.fixture
def overrides(cli, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/82cefe9", tmp_path, dirs_exist_ok=True)
    return Path("overrides.txt").read_text().split()


@pytest.mark.parametrize("recipe", ["fp8", "bf16", "scalify"])
def test_every_array_goes_into_the_state_and_keeps_its_checksum(overrides, recipe):
    config = load_config([*overrides, f"precision={recipe}"]).resolved(steps=8, tokenizer_size=256)
    program = build_program(config, local_mesh((1, 1)))
    checkpoint = Path(f"{recipe}_stopped/checkpoints/4").absolute()
    shapes = stored_shapes(program)
    found, _ = Survey(program.layout)(stored_slots(program, load(checkpoint, program)[0]), shapes)
    assert found == read_manifest(checkpoint).arrays


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp8", "bf16", "scalify"])
def test_a_stopped_run_resumes_and_a_finished_one_is_done(cli, overrides, recipe):
    train, run = ["train", *overrides, f"precision={recipe}"], f"{recipe}_stopped"
    outcome = cli(*train, f"run_dir={run}")
    assert (outcome.code, outcome.err) == (0, "")
    # That release's own losses: another compiler may round otherwise.
    ours, theirs = ([x["loss"] for x in read_metrics(r)] for r in (run, f"{recipe}_finished"))
    np.testing.assert_allclose(ours, theirs, atol=3e-3)
    before = snapshot(run := f"{recipe}_finished")
    assert "has finished its 8 steps" in cli(*train, f"run_dir={run}").out
    assert snapshot(run) == before


@pytest.mark.slow
def test_a_finished_run_branches_and_goes_on_when_asked(cli, overrides):
    train, run = ["train", *overrides, "precision=fp8"], "fp8_finished"
    before = snapshot(run)
    assert "optimizer.b2: 0.95 -> 0.9" in cli(*train, f"run_dir={run}", "optimizer.b2=0.9").err
    assert cli(*train, f"branch_from={run}", "run_dir=branch", "steps=10").code == 0
    assert snapshot(run) == before
    assert cli(*train, f"run_dir={run}", "steps=10").code == 0
    assert curve("branch") == curve(run)[8:] and read_summary(run)["tokens"] == 10 * 2 * 16
    assert sorted(path.name for path in Path(run, "checkpoints").iterdir()) == ["10", "8"]


@pytest.mark.slow
@pytest.mark.parametrize("run", ["fp8_finished", "bf16_stopped", "scalify_finished"])
def test_it_generates_exports_and_reports(cli, overrides, run):
    generated = cli("generate", run, "--prompt", "the", "--max-tokens", "4", "--mesh", "1x1")
    assert generated.code == 0 and generated.out.strip()
    exported = json.loads(cli("export", run, "--out", "model", "--json").out)
    sizes = [x.size for x in load_file("model/model.safetensors").values()]
    assert exported["parameters"] == sum(sizes) == read_summary(run)["parameters"]
    assert cli("report", run).code == 0
    assert run.partition("_")[2] in Path(run, "report.html").read_text()
