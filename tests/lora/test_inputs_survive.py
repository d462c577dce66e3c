"""No command writes over what it reads, or over what its source needs."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import snapshot
from tests.inference.test_bad_input import refused

pytestmark = pytest.mark.usefixtures("shared_programs")


@pytest.fixture
def model(cli, base):
    """An export that nobody has touched, and that a later one may therefore replace."""
    assert cli("export", base, "--out", "model").code == 0
    before = snapshot(Path("model"))
    yield Path("model")
    assert snapshot(Path("model")) == before


def test_a_model_is_not_exported_onto_itself_under_any_spelling(cli, model):
    Path("link").symlink_to(model)
    Path("links").mkdir()
    for file in model.iterdir():
        Path("links", file.name).symlink_to(file.absolute())
    spellings = ["model", "link", "links/../model/", model.absolute()]
    for source, out in [*((x, "model") for x in (*spellings, "links")), ("model", "link")]:
        refused(cli("export", source, "--dtype", "fp8", "--out", out), "source needs")
    assert [cli("export", model, "--out", "other").code for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_a_base_that_has_moved_is_not_replaced_by_its_adapter(cli, model, trained):
    refused(cli("export", trained, "--adapter", "--base", model, "--out", model), "source needs")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, False])
def test_a_run_is_not_exported_onto_the_model_that_it_started_from(cli, model, adapting, lora):
    command = adapting if lora else [*adapting, "lora.rank=null", "precision=fp32"]
    assert cli(*command, "model.pretrained=model", "steps=6", "run_dir=run").code == 0
    refused(cli("export", "run", "--out", model), "source needs")
    if lora:
        shutil.move("run/config.yaml", "elsewhere.yaml")
        refused(cli("export", "run", "--adapter", "--out", model), "source needs")


def test_verify_writes_its_hlo_over_no_other_file(cli):
    Path("mine.yaml").write_text("steps: 3\n")
    refused(cli("verify", "--hlo", "mine.yaml"), "holds no HLO")
    assert Path("mine.yaml").read_text() == "steps: 3\n"
