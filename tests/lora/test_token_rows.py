"""The rows of the embedding and the head that train under LoRA, and how they leave a run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml

from fp8train.inference.source import open_source
from tests.data.helpers import turns, write_lines
from tests.helpers import read_metrics
from tests.inference.test_bad_input import refused
from tests.lora.conftest import SETTINGS
from tests.pretrained import as_json, edit_json, write_model

pytestmark = pytest.mark.usefixtures("shared_programs")
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}a{% endif %}"
)
TRAIN = ["train", *SETTINGS, "lora.rank=2", "data.path=a.jsonl", "precision=fp32"]
TRAIN += ["model.pretrained=model", "optimizer.lr=0.05", "checkpoint.every=99"]


def write_base(architecture, *, rows):
    """Its <|stop|> is token 256. If that has a row, it is one of sixteen that are nearly equal."""
    folder = write_model(Path("model"), architecture, vocab_size=rows)
    listed = {"256": {"content": "<|stop|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, chat_template=TEMPLATE)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[name][256:] = tensors[name][256:] / 100 + tensors[name][-1]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    write_lines("a.jsonl", [{"messages": turns(f"{n}?", "oak")} for n in range(99)])


def tokens_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["lora"]["tokens"]


def test_a_token_past_the_embedding_is_refused_only_where_it_is_used(cli):
    write_base("llama3", rows=256)
    assert open_source("model").model.vocab_size == 256
    Path("a.txt").write_text("plain text " * 99)
    assert cli("prepare", "model.pretrained=model", "data.path=a.txt").code == 0
    chats = ["prepare", "model.pretrained=model", "data.path=a.jsonl"]
    refused(cli(*chats), "<|stop|>", "no row")
    refused(cli(*chats, "--show", "1"), "<|stop|>", "no row")
    assert cli(*chats, "lora.rank=16", "--show", "1").code == 0
    refused(cli("generate", "model", "--prompt", "a<|stop|>"), "<|stop|>", "no row")


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "rows"), [("llama3", 272), ("llama2", 256)])
def test_it_learns_to_stop_here_and_in_each_export(cli, reference, architecture, rows):
    import peft
    import torch

    from benchmarks import peft_agreement

    write_base(architecture, rows=rows)
    assert cli(*TRAIN, "steps=40", "run_dir=run").code == 0 and tokens_of("run") == [256]
    asked = as_json("generate", "run", "--chat", "--prompt", "7?", "--max-tokens", 9)
    assert asked["completions"][0]["tokens"] == [*b"oak", 256]

    ids = [*b"u7?", 256, *b"aoak", 256]
    ours = peft_agreement.ours(open_source("run"), ids)[0]
    for out, flags in {f"merged-{rows}": [], "out": ["--adapter"]}.items():
        assert cli("export", "run", "--out", out, *flags).code == 0
        load = peft.AutoPeftModelForCausalLM.from_pretrained if flags else reference.model
        theirs = load(out, dtype="float32")(torch.tensor([ids])).logits[0].detach()
        np.testing.assert_allclose(theirs, ours, atol=2e-3)
        assert 256 in json.loads(Path(out, "generation_config.json").read_text())["eos_token_id"]
    assert reference.tokenizer("out").eos_token_id == 256


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama3", "llama2"])
def test_the_rows_move_as_they_do_when_all_weights_train(cli, architecture):
    """One step of SGD, on a mesh that splits the vocabulary."""
    write_base(architecture, rows=272)
    one = [x for x in TRAIN if "rank" not in x] + ["optimizer=sgd", "steps=1", "mesh=2x2"]
    tables = []
    for name, more in {"all": [], "rows": ["lora.rank=2", "lora.tokens=[256,111]"]}.items():
        assert cli(*one, *more, f"run_dir={name}").code == 0
        assert cli("export", name, "--out", f"{name}-out").code == 0
        found = safetensors.numpy.load_file(f"{name}-out/model.safetensors")
        tables.append([x[[111, 256]] for n, x in sorted(found.items()) if len(x) == 272])
    np.testing.assert_allclose(*tables, atol=1e-6)


@pytest.mark.slow
def test_adapters_go_on_with_more_rows_over_a_base_that_has_moved(cli):
    write_base("llama3", rows=272)
    full = [x for x in TRAIN if "rank" not in x]
    assert cli(*full, "optimizer.lr=1e-9", "steps=1", "run_dir=base").code == 0
    silent = [x for x in TRAIN if "pretrained" not in x]
    assert cli(*silent, "init_from=base", "lora.tokens=[111]", "steps=9", "run_dir=first").code == 0
    shutil.move("base", "moved")
    second = [*silent, "init_from=first", "optimizer.lr=1e-9", "steps=1", "run_dir=second"]
    assert "point lora.base_path at it" in cli(*second).err
    assert cli(*second, "lora.base_path=moved").code == 0 and tokens_of("second") == [111, 256]
    before, after = (read_metrics(run)[-1]["val_loss"] for run in ("first", "second"))
    assert after == pytest.approx(before, rel=1e-5)


@pytest.mark.slow
def test_a_base_that_is_named_is_checked_for_an_adapter_too(cli, trained, base):
    write_model(Path("other"), dtype=np.float32)
    refused(cli("export", trained, "--adapter", "--base", "other", "--out", "out"), "has changed")
    assert not Path("out").exists()
    shutil.copytree(base, "copy")
    assert cli("export", trained, "--adapter", "--base", "copy", "--out", "out").code == 0
