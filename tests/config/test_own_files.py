"""Experiments as people write them: each works, or the message shows the lines to write."""

import shutil
from pathlib import Path

import pytest

from fp8train.runs.settings import load_config
from tests.helpers import ROOT

HEADER = "# @package _global_\n"
MORE = {
    "commented": f"# Mine.\n{HEADER}steps: 5\n",
    "marked": f"\ufeff{HEADER}steps: 5\n",
    "listed": f"{HEADER}defaults:\n  - precision: bf16\n",
    "inner": f"{HEADER}data:\n  sources.a.path: x\n",
    "child": f"{HEADER}defaults: [mnist]\nsteps: 5\n",
}
BF16 = "defaults:\n  - override /precision: bf16"


@pytest.fixture
def folder(cli):
    shutil.copytree(ROOT / "tests/fixtures/inputs/configs", "mine")
    for name, text in MORE.items():
        Path(f"mine/experiment/{name}.yaml").write_text(text)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        *((name, HEADER.strip()) for name in ("marker", "nohead", "commented", "marked")),
        ("prec", BF16),
        ("listed", BF16),
        ("dotted", "optimizer:\n  lr: 0.1"),
        ("inner", "data:\n  sources:\n    a:\n      path: x"),
        ("both", "epochs: null"),
        ("child", "epochs: null"),
    ],
)
def test_the_message_shows_lines_that_work(cli, folder, name, lines):
    for command in ("train", "prepare", "plan"):
        outcome = cli(command, "--config-dir", "mine", f"experiment={name}")
        assert outcome.code == 2 and f"mine/experiment/{name}.yaml" in outcome.err
        assert [line[2:] for line in outcome.err.splitlines()[1:]] == lines.splitlines()
    Path(f"mine/experiment/{name}.yaml").write_text(HEADER + lines)
    load_config([f"experiment={name}"], "mine")


def test_a_yml_file_and_a_length_on_the_command_line(cli, folder):
    outcome = cli("train", "-cd", "mine", "experiment=short")
    assert outcome.code == 2
    assert outcome.err.endswith("mv mine/experiment/short.yml mine/experiment/short.yaml\n")
    assert load_config(["experiment=both", "steps=7"], "mine").epochs is None
