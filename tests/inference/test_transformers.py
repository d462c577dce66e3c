"""Each architecture, imported and exported, against `transformers`."""

import itertools
import json

import numpy as np
import pytest

from benchmarks.uncached import float32_logits
from fp8train.inference import export
from fp8train.inference.source import open_source
from fp8train.models.hub_config import from_config_json
from tests.helpers import ROOT, prose
from tests.pretrained import ARCHITECTURES, read_tensors, write_model

TOKENS = list(prose(48).encode())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_match_before_and_after_an_export(reference, cli, tmp_path, architecture):
    folder = write_model(tmp_path / "in", architecture, shards=2)
    assert cli("export", folder, "--out", "out").code == 0
    source = open_source(str(folder))
    ours = float32_logits(source, len(TOKENS))(TOKENS)
    assert ours.std() > 1
    for path in (folder, tmp_path / "out"):
        np.testing.assert_allclose(ours, reference.logits(path, TOKENS), atol=1e-4)

    # What this version of `transformers` writes means the same model.
    saved = json.loads(reference.model(folder).config.to_json_string())
    assert from_config_json(saved) == from_config_json(
        json.loads((folder / "config.json").read_text())
    )


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    list(zip(ARCHITECTURES, itertools.cycle(["bfloat16", "float16", "float32"]))),
)
def test_import_then_export_keeps_every_bit(cli, tmp_path, monkeypatch, architecture, dtype):
    monkeypatch.setattr(export, "SHARD_BYTES", 60_000)  # Some come out in one file, some in three.
    folder = write_model(tmp_path / "in", architecture, dtype=np.dtype(dtype), shards=3)
    done = json.loads(cli("export", folder, "--out", "out", "--json").out)
    assert read_tensors(tmp_path / "out") == read_tensors(folder)
    assert done["dtype"] == dtype
    before, after = (open_source(str(path)) for path in (folder, tmp_path / "out"))
    stretched = vars(before.model) | {"context": before.model.longest}
    assert stretched == vars(after.model) | {"pretrained": str(folder)}
    assert after.load(None, False)[0]("final_norm.weight", None).dtype == dtype


@pytest.mark.parametrize("architecture", ["gemma3", pytest.param("yarn", marks=pytest.mark.slow)])
def test_the_decoder_gives_transformers_tokens(reference, cli, tmp_path, architecture):
    folder = write_model(tmp_path / "in", architecture, tie_word_embeddings=False)
    flags = ["--prompt", prose(24), "--max-tokens", 12, "--precision", "fp32", "--json"]
    (ours,) = json.loads(cli("generate", folder, *flags).out)["completions"]
    assert ours["tokens"] == reference.greedy(folder, TOKENS[:24], 12)
    assert len(set(ours["tokens"])) > 3


@pytest.mark.slow
@pytest.mark.usefixtures("untried_kernels")
@pytest.mark.parametrize(
    ("layers", "settings"),
    [(2, "precision=fp8 kernels=pallas data.pack=true"), (1, "precision=scalify")],
)
def test_gemma_trains_and_comes_back(reference, cli, tmp_path, corpus, layers, settings):
    folder = write_model(tmp_path / "in", "gemma3", num_hidden_layers=layers)
    short = ["steps=6", "batch_size=4", "seq_len=16", "mesh=1x1", "optimizer.lr=0.02"]
    outcome = cli(
        "train",
        f"model.pretrained={folder}",
        f"data.path={corpus}",
        *short,
        *settings.split(),
        "run_dir=run",
    )
    assert outcome.code == 0, outcome.err
    assert cli("export", "run", "--out", "out").code == 0
    assert reference.loss(tmp_path / "out", TOKENS) < reference.loss(folder, TOKENS) - 1
    ours = float32_logits(open_source("run"), len(TOKENS))(TOKENS)
    np.testing.assert_allclose(ours, reference.logits(tmp_path / "out", TOKENS), atol=1e-4)


def test_eval_agrees_with_transformers(reference, cli, tmp_path):
    folder = write_model(tmp_path / "in", "qwen3")
    (tmp_path / "short.txt").write_bytes(bytes(TOKENS))
    scored = json.loads(
        cli("eval", folder, "--data", "short.txt", "--precision", "fp32", "--json").out
    )
    assert scored["tokens"] == len(TOKENS) - 1
    assert scored["loss"] == pytest.approx(reference.loss(folder, TOKENS), abs=1e-5)
    assert scored["perplexity"] == pytest.approx(np.exp(scored["loss"]))


def test_a_released_run_on_bytes_exports_and_decodes_alike(reference, cli, tmp_path):
    run = ROOT / "tests/fixtures/format_1/run"
    assert cli("export", run, "--out", "out").code == 0
    flags = ["--prompt", "é世 a", "--max-tokens", 8, "--precision", "fp32", "--json"]
    (ours,) = json.loads(cli("generate", run, *flags).out)["completions"]
    tokenizer = reference.tokenizer(tmp_path / "out")
    text = "é世 a\x00\n\t ~\x7f\xad  ."
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text
    assert ours["tokens"] == reference.greedy(tmp_path / "out", list("é世 a".encode()), 8)
