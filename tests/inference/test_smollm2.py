"""A real model, against `transformers`. These download it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from benchmarks.uncached import float32_logits
from fp8train.inference.source import open_source
from tests.environment import online
from tests.pretrained import SMOL, edit_json, read_tensors

pytestmark = pytest.mark.slow
PROMPT = "The history of the number zero begins"


@pytest.fixture(scope="module")
def smol(reference, tmp_path_factory):
    """Fetched by its Hub name, and exported. The tests themselves are kept off the network."""
    out = tmp_path_factory.mktemp("smol") / "out"
    command = [sys.executable, "-m", "fp8train", "export", SMOL, "--out", out]
    subprocess.run(command, env=online(), check=True)
    return out


def test_its_export_is_bit_equal(smol):
    fetch = f"import huggingface_hub as h; print(h.hf_hub_download('{SMOL}', 'model.safetensors'))"
    found = subprocess.check_output([sys.executable, "-c", fetch], env=online(), text=True)
    assert read_tensors(smol) == read_tensors(Path(found.strip()).parent)


def test_its_logits_and_loss(reference, smol, reference_data, cli, tmp_path):
    text = (reference_data / "tinyshakespeare.txt").read_text()[:400]
    (tmp_path / "a.txt").write_text(text)
    ids = reference.tokenizer(smol)(text)["input_ids"]
    ours = float32_logits(open_source(str(smol)), len(ids))(ids)
    np.testing.assert_allclose(ours, reference.logits(smol, ids), atol=1e-3)
    scored = json.loads(cli("eval", smol, "--data", "a.txt", "--precision", "fp32", "--json").out)
    assert scored["loss"] == pytest.approx(reference.loss(smol, ids), abs=1e-4)


def test_its_32_greedy_tokens(reference, smol, cli):
    flags = ["--prompt", PROMPT, "--max-tokens", 32, "--precision", "fp32", "--json"]
    (ours,) = json.loads(cli("generate", smol, *flags).out)["completions"]
    tokenizer = reference.tokenizer(smol)
    assert ours["tokens"] == reference.greedy(smol, tokenizer(PROMPT)["input_ids"], 32)
    assert ours["text"] == tokenizer.decode(ours["tokens"])


def first_layers(model, count, folder):
    """A copy of the model without its later layers."""
    path = shutil.copytree(model, folder) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    later = [n for n in tensors if ".layers." in n and int(n.split(".")[2]) >= count]
    kept = {name: x for name, x in tensors.items() if name not in later}
    safetensors.numpy.save_file(kept, path, metadata={"format": "pt"})
    edit_json(folder / "config.json", num_hidden_layers=count)
    return folder


def test_its_adapters_against_peft(smol, corpus, cli, tmp_path):
    from benchmarks.peft_agreement import agreement

    base = first_layers(smol, 4, tmp_path / "base")
    settings = ["experiment=lora", f"model.pretrained={base}", f"data.path={corpus}", "mesh=1x1"]
    settings += ["precision=fp32", "lora.base=bf16", "steps=3", "batch_size=1", "seq_len=32"]
    assert cli("train", *settings, "eval.max_tokens=32", "run_dir=run").code == 0
    found = agreement(tmp_path / "run", PROMPT, 32, tmp_path)
    assert max(found["logits"], found["gradients"]) < 1e-3 < found["adapter's effect on the logits"]
    assert found["gradients, relative in the L2 norm"] < 1e-3
    assert found["ours"] == found["PEFT"] == found["merged"]
    size = sum(x.stat().st_size for x in Path("run/checkpoints/3").rglob("*") if x.is_file())
    assert size <= 13 * json.loads(Path("run/summary.json").read_text())["trainable_parameters"]
