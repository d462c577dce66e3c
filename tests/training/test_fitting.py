"""`seq_len=auto` and `batch_size=auto`, as the experiments for fine-tuning have them."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from fp8train.config.data import DataConfig
from fp8train.data import flags
from fp8train.inference.score import open_rows
from fp8train.inference.source import open_source
from fp8train.runs.settings import load_config
from fp8train.training import resolve
from fp8train.training.inputs import Inputs, without_data
from tests.data.helpers import write_lines
from tests.helpers import SMALL, curve, prose, small_program
from tests.inference.test_bad_input import refused
from tests.pretrained import edit_json, write_model


@pytest.fixture
def tuning(cli):
    write_model(Path("model"), max_position_embeddings=4096)
    return ["experiment=finetune", "model.pretrained=model", "data.path=a.jsonl"]


def write_chats(*lengths):
    rows = [{"prompt": f"{n}?", "completion": prose(x)} for n, x in enumerate(lengths)]
    write_lines("a.jsonl", rows)


@pytest.mark.parametrize(
    ("lengths", "epochs"),
    [
        ([4] * 50, 1),
        ([4] * 50, 3),
        ([4] * 200, 1),
        ([3000, *[4] * 49], 3),
        ([4] * 49 + [900], 1),
        ([700] * 300, 1),
    ],
)
def test_conversations_are_whole_and_get_enough_updates(tuning, lengths, epochs):
    write_chats(*lengths)
    inputs = Inputs(load_config([*tuning, f"epochs={epochs}"]))
    config, (part,) = inputs.asked, inputs.data.parts.values()
    assert inputs.last_step() >= 30
    assert inputs.last_step() * config.batch_size <= epochs * part.rows
    both = (part.train_rows, inputs.data.held_out["data"].rows)
    rows = [x[n] for x in both for n in range(x.count)]
    assert (np.stack(rows) & flags.EMPTY == 0).sum() == len(part.cache)
    assert config.batch_size // config.accumulate * config.seq_len <= 4096


def test_the_context_and_the_mesh_set_limits(tuning, notices):
    write_chats(5000, *[4] * 60)
    config = Inputs(load_config([*tuning, "mesh=3x1"])).asked
    assert (config.seq_len, config.batch_size) == (4096, 3)
    assert "1 are cut off" in notices[0]


def test_epochs_are_never_exceeded(cli):
    Path("a.txt").write_text(prose(99))
    refused(
        cli("train", *SMALL, "mesh=1x1", "data.path=a.txt", "epochs=1"), "less than one batch of 8"
    )


def test_a_compile_says_which_sizes_it_has(tuning, notices):
    assert without_data(load_config(tuning[:2]), devices=16).batch_size == 16
    assert without_data(load_config(tuning)).seq_len == 512 and "does not exist" in notices.pop()
    write_chats(*[600] * 200)
    assert without_data(load_config(tuning)).seq_len == 640
    assert "assumed to be seq_len=512 batch_size=16" in notices[0] and "seq_len=640" in notices[1]


@pytest.mark.slow
def test_a_run_gives_way_to_the_memory_and_keeps_its_sizes(cli, tuning, monkeypatch):
    def fits(program):
        config = program.config
        return config.batch_size // config.accumulate * config.seq_len <= 256

    write_chats(300, *[40] * 60)
    command = ["train", *tuning, "mesh=1x1", "precision=fp32", "run_dir=run"]
    with monkeypatch.context() as small:
        small.setattr(resolve, "_fits", fits)
        assert "rows of 384 tokens do not fit" in cli(*command, "steps=2").err
    before = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (before["seq_len"], before["accumulate"], before["model"]["remat"]) == (256, 8, "full")
    assert cli(*command, "steps=3").code == 0 and len(curve("run")) == 3
    after = yaml.safe_load(Path("run/config.yaml").read_text())
    assert all(
        after[key] == before[key] for key in ("seq_len", "batch_size", "accumulate", "model")
    )


@pytest.mark.slow
def test_the_compile_decides_what_fits(monkeypatch):
    program = small_program("precision=fp32", "model.layers=1")
    assert resolve._fits(program)
    monkeypatch.setattr(resolve, "room_of", lambda *_: 100_000)  # Its state alone takes more.
    assert not resolve._fits(program)


def test_the_default_length_cuts_no_conversation(cli):
    write_chats(300, *[4] * 60)
    assert Inputs(load_config(["data.path=a.jsonl"])).asked.seq_len == 384
    assert Inputs(load_config(["data.path=a.jsonl", "seq_len=128"])).asked.seq_len == 128


def test_eval_cuts_no_conversation_that_fits_the_context(tuning):
    write_chats(2000, 4)
    rows, length = open_rows(open_source("model"), DataConfig("a.jsonl"))
    assert (rows.cut, rows.dropped, length) == (0, 0, 2032)


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ("", 3e-3),
        ("model=llama_8b", 3.8e-4),
        ("model=llama_8b optimizer.lr=3e-3", 3e-3),
        ("model.pretrained=model", 1.4e-5),
        ("model.pretrained=model experiment=finetune", 1.4e-5),
        ("model.pretrained=model experiment=lora", 1.4e-4),
    ],
)
def test_the_default_rate_suits_the_model(tuning, settings, rate):
    edit_json(Path("model/config.json"), hidden_size=4096)
    assert load_config(settings.split()).optimizer.lr == pytest.approx(rate, rel=0.03)
