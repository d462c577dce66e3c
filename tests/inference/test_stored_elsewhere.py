"""Models whose tokens or tensors lie in another of the places that `transformers` reads."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from benchmarks.uncached import float32_logits
from fp8train.data.tokenizer import ByteTokenizer, load_tokenizer
from fp8train.inference.source import open_source
from fp8train.runs.settings import load_config
from tests.inference.test_bad_input import refused
from tests.pretrained import edit_json, write_model

NEW = {"content": "<new>", "special": True, "normalized": False}
TOKENS = {
    "listed": {"tokenizer_config.json": {"added_tokens_decoder": {"256": NEW}}},
    "stripping": {
        "tokenizer_config.json": {"added_tokens_decoder": {"256": NEW | {"lstrip": True}}}
    },
    "named": {
        "tokenizer_config.json": {"pad_token": "<new>", "additional_special_tokens": ["<b>"]}
    },
    "added": {"added_tokens.json": {"<new>": 256, "<b>": 257}},
    "mapped": {"special_tokens_map.json": {"eos_token": NEW}},
}


@pytest.mark.parametrize("case", [*TOKENS, "GPT2Tokenizer", "Qwen2Tokenizer"])
def test_the_same_ids(tmp_path, reference, case):
    folder = write_model(tmp_path / "model", "qwen2" if "Qwen" in case else "llama3")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    for name, values in TOKENS.get(case, {}).items():
        if not (folder / name).exists():
            (folder / name).write_text("{}")
        edit_json(folder / name, **values)
    if case not in TOKENS:
        (folder / "tokenizer.json").unlink()
        vocab = ByteTokenizer().definition["model"]["vocab"] | {"ab": 256, "12": 257}
        (folder / "vocab.json").write_text(json.dumps(vocab))
        (folder / "merges.txt").write_text("#version: 0.2\na b\n1 2\n")
        edit_json(folder / "tokenizer_config.json", tokenizer_class=case)
    ours, theirs = load_tokenizer(str(folder)), reference.tokenizer(folder)
    text = "ab 123 <new><b><|end|>"
    assert ours.ids(text) == theirs(text).input_ids != ByteTokenizer().ids(text)
    assert ours.end == [theirs.eos_token_id]


def test_a_run_keeps_the_tokens_that_an_earlier_release_read(tmp_path):
    folder = write_model(tmp_path / "model")
    before = load_tokenizer(str(folder)).fingerprint
    (folder / "added_tokens.json").write_text('{"<new>": 256}')
    assert (load_tokenizer(str(folder)).size, load_tokenizer(str(folder), before).size) == (
        257,
        256,
    )


EMBEDDING = "model.embed_tokens.weight"
TENSORS = {
    "no prefix": lambda x: {name.removeprefix("model."): y for name, y in x.items()},
    "head alone": lambda x: {"lm_head.weight": x.pop(EMBEDDING), **x},
    "own head": lambda x: x | {"lm_head.weight": x[EMBEDDING][::-1].copy()},
    "value head": lambda x: x | {"v_head.summary.weight": np.ones((1, 32), "f4")},
    "doubles": lambda x: {name: y.astype("f8") for name, y in x.items()},
    "named": dict,
}


def agrees(reference, folder):
    ids = list(b"a few tokens")
    ours = float32_logits(open_source(str(folder)), len(ids))(ids)
    theirs = reference.transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    logits = theirs(reference.torch.tensor([ids])).logits[0].detach()
    np.testing.assert_allclose(ours, logits, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", TENSORS)
def test_the_same_logits(tmp_path, reference, case):
    path = write_model(tmp_path / "model", dtype=np.float32) / "model.safetensors"
    tensors = TENSORS[case](safetensors.numpy.load_file(path))
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    if case == "named":
        edit_json(path.with_name("config.json"), transformers_weights="other.safetensors")
        path.rename(path.with_name("other.safetensors"))
    agrees(reference, path.parent)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_that_are_saved_together_and_their_own_balance(tmp_path, reference, kind):
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 12, "moe_intermediate_size": 12}
    sizes |= {"num_local_experts": 3, "num_experts_per_tok": 2, "initializer_range": 0.25}
    config = transformers.AutoConfig.for_model(kind, **sizes, router_aux_loss_coef=0.003)
    made = transformers.AutoModelForCausalLM.from_config(config)
    made.save_pretrained(tmp_path, save_original_format=False)
    (tmp_path / "tokenizer.json").write_text(json.dumps(ByteTokenizer().definition))
    assert any(
        "gate_up_proj" in x for x in safetensors.numpy.load_file(tmp_path / "model.safetensors")
    )
    agrees(reference, tmp_path)
    named = f"model.pretrained={tmp_path}"
    assert load_config([named]).model.balance_weight == 0.003
    assert load_config([named, "model.balance_loss=0"]).model.balance_weight == 0


@pytest.mark.parametrize(
    ("architecture", "changed", "cause"),
    [("qwen3", {"attention_bias": True}, "drops the bias"), ("qwen2", {}, "only some layers")],
)
def test_what_vllm_would_misread_is_not_exported_for_it(cli, architecture, changed, cause):
    write_model(Path("model"), architecture, **changed)
    refused(cli("export", "model", "--out", "out", "--dtype", "fp8"), cause)
    assert not Path("out").exists()
    wide = cli("export", "model", "--out", "out")
    assert wide.code == 0 and "is for transformers" in wide.err and cause in wide.err


def test_an_export_has_the_context_that_yarn_stretches_it_to(cli):
    write_model(Path("model"), "yarn")
    assert cli("export", "model", "--out", "out").code == 0
    config = json.loads(Path("out/config.json").read_text())
    original = config["rope_parameters"]["original_max_position_embeddings"]
    assert (config["max_position_embeddings"], original) == (64, 16)
