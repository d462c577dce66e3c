"""What the user wrote counts, even where it equals a default; and only that."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest

from fp8train.config.keys import HARMLESS
from fp8train.config.schema import OptimizerConfig
from fp8train.config.stored import deciding
from fp8train.errors import UsageError
from fp8train.runs.settings import load_config
from tests.pretrained import write_model


@pytest.fixture
def load(cli):
    """Loads a config with one file of the user's own."""

    def with_file(group, text, *overrides):
        Path("mine", group).mkdir(parents=True, exist_ok=True)
        header = "# @package _global_\n" * (group == "experiment")
        Path("mine", group, "own.yaml").write_text(header + text)
        return load_config([f"{group}=own", *overrides], "mine")

    return with_file


def test_a_default_that_a_file_spells_out_is_held_under_auto_sizes(load):
    text = "defaults: [llama_8b_8k]\nseq_len: auto\naccumulate: 1\neval: {every: null}"
    blanks = set(load("experiment", text).blanks)
    assert {"seq_len", "eval.every", "data.fill"} <= blanks
    assert not {"accumulate", "model.remat", "batch_size"} & blanks
    assert {"accumulate", "model.remat"} <= set(load("experiment", "seq_len: auto").blanks)


def test_only_what_was_written_can_contradict_a_pretrained_model(cli, load):
    write_model(Path("model"))
    assert load("model", "defaults: [tiny, _self_]\npretrained: model").model.layers == 2
    with pytest.raises(UsageError, match=r"model\.layers=4 cannot apply.*Drop model\.layers"):
        load("experiment", "model: {pretrained: model, layers: 4}")
    assert "model.layers=4 cannot apply" in cli("train", "-cd", "mine", "experiment=own").err
    with pytest.raises(UsageError, match="Drop the preset"):
        load_config(["model=llama_1b", "model.pretrained=model"])


def test_a_rate_in_a_file_or_in_a_mapping_is_kept(load):
    assert load("optimizer", "lr: 3e-3", "model=llama_8b").optimizer.lr == 3e-3
    assert load_config(["model=llama_8b", "optimizer={lr:3e-3}"]).optimizer.lr == 3e-3


def test_a_plugins_key_counts_unless_it_declares_otherwise(monkeypatch):
    @dataclass(frozen=True)
    class Mine(OptimizerConfig):
        beta: float = 0.5
        verbose: Annotated[bool, HARMLESS] = False

    monkeypatch.setitem(OptimizerConfig.variants, "mine", Mine)
    assert deciding({"optimizer": {"beta": 0.5, "verbose": True}}) == {"optimizer.beta": 0.5}
