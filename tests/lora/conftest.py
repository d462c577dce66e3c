import shutil

import pytest

from tests.helpers import run_command
from tests.pretrained import write_model
from tests.sharing import sharing

SETTINGS = ["batch_size=4", "seq_len=16", "mesh=1x1", "log.every=1", "checkpoint.every=2"]
SETTINGS += ["optimizer.schedule=constant", "optimizer.warmup_steps=0", "optimizer.lr=0.01"]


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base") / "model")


@pytest.fixture(scope="session")
def adapting(corpus):
    """A command that lacks only its base."""
    return ["train", *SETTINGS, "lora.rank=4", f"data.path={corpus}"]


@pytest.fixture(scope="session")
def trained(adapting, base, tmp_path_factory):
    """Six steps over an FP8 base, which no test may change."""
    run = tmp_path_factory.mktemp("lora") / "run"
    with sharing():
        outcome = run_command(*adapting, f"model.pretrained={base}", "steps=6", f"run_dir={run}")
    assert outcome.code == 0, outcome.err
    return run


@pytest.fixture
def interrupted(trained, tmp_path):
    """As a kill after step 4 would leave it."""
    run = shutil.copytree(trained, tmp_path / "interrupted")
    shutil.rmtree(run / "checkpoints/6")
    (run / "summary.json").unlink()
    return run
