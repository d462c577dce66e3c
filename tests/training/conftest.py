import shutil

import pytest

from tests.helpers import run_command
from tests.sharing import sharing

TINY = ["model.layers=1", "model.width=16", "batch_size=4", "seq_len=16", "mesh=1x1", "log.every=1"]


@pytest.fixture(scope="session")
def tiny(corpus):
    """A command that costs few and small compiles."""
    settings = ["precision=fp32", "optimizer.schedule=constant", "optimizer.warmup_steps=0"]
    return ["train", *TINY, *settings, "checkpoint.every=2", f"data.path={corpus}"]


@pytest.fixture(scope="session")
def original(tiny, tmp_path_factory):
    """Its run of six steps, which no test may change."""
    run = tmp_path_factory.mktemp("original") / "run"
    with sharing():
        outcome = run_command(*tiny, "steps=6", f"run_dir={run}")
    assert outcome.code == 0, outcome.err
    return run


@pytest.fixture
def done(original, tmp_path):
    return shutil.copytree(original, tmp_path / "done")


@pytest.fixture
def halfway(original, tmp_path):
    """As a kill after step 4 would leave it."""
    run = shutil.copytree(original, tmp_path / "halfway")
    shutil.rmtree(run / "checkpoints/6")
    (run / "summary.json").unlink()
    return run
