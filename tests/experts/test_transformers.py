"""Tiny random Qwen3-MoE and Mixtral models, which `transformers` itself makes, in float32."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy

from benchmarks.uncached import float32_logits
from fp8train.data.tokenizer import ByteTokenizer
from fp8train.inference.runner import Runner
from fp8train.inference.source import open_source
from tests.helpers import prose
from tests.inference.test_bad_input import refused
from tests.pretrained import as_json, edit_json, read_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_programs")]

TOKENS = list(prose(40).encode())
SIZES = {"vocab_size": 272, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.25}
MODELS = {
    "mixtral": ("mixtral", {"intermediate_size": 24, "num_local_experts": 4, "sliding_window": 9}),
    "qwen3": ("qwen3_moe", {"num_experts": 5, "num_experts_per_tok": 3, "norm_topk_prob": True}),
    "qwen3, raw gates": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, reference, tmp_path_factory):
    import torch
    import transformers

    kind, own = MODELS[request.param]
    own = own | {"moe_intermediate_size": 16} if kind == "qwen3_moe" else own
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **own, eos_token_id=255)
    made, folder = (
        transformers.AutoModelForCausalLM.from_config(config),
        tmp_path_factory.mktemp(kind),
    )
    made.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(ByteTokenizer().definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    return made, folder


def test_logits_decoding_and_a_round_trip(reference, cli, model, tmp_path):
    folder = model[1]
    wanted = reference.logits(folder, TOKENS)
    ours = float32_logits(open_source(str(folder)), len(TOKENS))(TOKENS)
    np.testing.assert_allclose(ours, wanted, atol=1e-4)
    flags = ["--prompt", prose(9), "--max-tokens", 12, "--precision", "fp32"]
    (found,) = as_json("generate", folder, *flags)["completions"]
    assert found["tokens"] == reference.greedy(folder, TOKENS[:9], 12)
    if not model[0].config.num_local_experts % 2:
        (split,) = as_json("generate", folder, *flags, "--mesh", "{expert:2}")["completions"]
        assert split["tokens"] == found["tokens"]
    assert cli("export", folder, "--out", "out").code == 0
    assert read_tensors(tmp_path / "out") == read_tensors(folder)
    np.testing.assert_array_equal(reference.logits(tmp_path / "out", TOKENS), wanted)


def test_the_balancing_loss_and_the_gradients(model):
    import torch

    made, folder = model
    made.router_aux_loss_coef = 0.5
    ids = torch.tensor([TOKENS])
    out = made(ids[:, :-1], output_router_logits=True)
    (torch.nn.functional.cross_entropy(out.logits[0], ids[0, 1:]) + 0.5 * out.aux_loss).backward()

    runner = Runner(open_source(str(folder)), "fp32")
    config = replace(runner.source.model, balance_loss=0.5, balance_pooled=True)
    skeleton, weights, _ = runner.whole_model(replace(runner.blueprint, config=config))

    def loss(weights):
        ours = skeleton.assemble(weights, {}, probes={})
        return ours.with_own_losses(ours(np.int32([TOKENS])).mean(1), 1)

    grads, terms = jax.jit(jax.grad(loss, has_aux=True))(weights)
    assert float(terms["balance_loss"]) == pytest.approx(0.5 * out.aux_loss.item(), abs=1e-4)
    for index, layer in enumerate(made.model.layers):
        experts = layer.mlp.experts
        gate_up = experts.gate_up_proj.grad.unflatten(1, (2, -1)).permute(0, 3, 1, 2)
        theirs = {"router": layer.mlp.gate.weight.grad, "experts.gate_up.kernel": gate_up}
        theirs["experts.down.kernel"] = experts.down_proj.grad.transpose(1, 2)
        for name, wanted in theirs.items():
            np.testing.assert_allclose(grads[f"layers.mlp.{name}"][index], wanted, atol=1e-4)
    np.testing.assert_allclose(grads["embedding"], made.model.embed_tokens.weight.grad, atol=1e-4)


@pytest.mark.parametrize("model", ["mixtral", "qwen3"], indirect=True)
def test_an_export_in_fp8(reference, cli, model, tmp_path):
    assert cli("export", model[1], "--out", "narrow", "--dtype", "fp8").code == 0
    with safetensors.safe_open(tmp_path / "narrow/model.safetensors", "numpy") as file:
        types = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    assert {x for n, x in types.items() if "experts" in n and n.endswith("weight")} == {"F8_E4M3"}
    assert {x for n, x in types.items() if n.endswith(".gate.weight")} == {"BF16"}
    wanted = reference.logits(model[1], TOKENS)
    ours = float32_logits(open_source("narrow"), len(TOKENS))(TOKENS)
    for found in (ours, reference.logits(tmp_path / "narrow", TOKENS)):  # Some tokens reroute.
        errors = np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
        assert 0.04 < np.median(errors) < 0.3


@pytest.mark.parametrize(
    ("model", "settings", "base"),
    [("mixtral", "mesh={expert:2}", "FP8"), ("qwen3", "mesh=1x1 precision=fp32", "float32")],
    indirect=["model"],
    scope="module",
)
def test_adapters_on_the_experts_load_in_peft_and_merge(
    reference, cli, corpus, model, settings, base, tmp_path
):
    import torch

    from benchmarks import peft_agreement

    command = ["train", f"model.pretrained={model[1]}", f"data.path={corpus}", "lora.rank=2"]
    command += ["steps=4", "batch_size=4", "seq_len=48", "optimizer.lr=0.02", "run_dir=run"]
    outcome = cli(*command, *settings.split())
    assert outcome.code == 0 and f"projections in {base}" in outcome.out
    assert cli("export", "run", "--out", "adapter", "--adapter").code == 0
    assert cli("export", "run", "--out", "merged").code == 0
    trained = safetensors.numpy.load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert sum(x.any() for n, x in trained.items() if "experts" in n and "lora_B" in n) > 18
    ours = peft_agreement.ours(open_source("run"), TOKENS)[0]
    assert np.abs(ours - reference.logits(model[1], TOKENS)).max() > 0.1
    np.testing.assert_allclose(reference.logits(tmp_path / "merged", TOKENS), ours, atol=2e-4)
    adapted = peft_agreement.load_adapter(tmp_path / "adapter")
    theirs = adapted(torch.tensor([TOKENS])).logits[0].detach()
    np.testing.assert_allclose(theirs, ours, atol=2e-4)


def test_a_run_resumes_exactly_and_is_exported_as_mixtral(reference, cli, corpus, tmp_path):
    from fp8train.runs.checkpoint.manifest import read_manifest

    command = ["train", "model=tiny_moe", "model.layers=1", "model.width=32", "seq_len=16"]
    command += [f"data.path={corpus}", "mesh=2x1", "steps=4", "checkpoint.every=2"]
    assert (
        cli(*command, "run_dir=run").code
        == cli(*command, "branch_from=run@2", "run_dir=b").code
        == 0
    )
    assert (
        len({str(read_manifest(tmp_path / x / "checkpoints/4").arrays) for x in ("run", "b")}) == 1
    )
    assert as_json("export", "run", "--out", "out")["architecture"] == "MixtralForCausalLM"
    ours = float32_logits(open_source("run"), 16)(TOKENS[:16])
    np.testing.assert_allclose(ours, reference.logits(tmp_path / "out", TOKENS[:16]), atol=1e-4)
    edit_json(tmp_path / "out/config.json", router_jitter_noise=0.1)
    refused(cli("eval", "out", "--data", corpus), "router_jitter_noise")
