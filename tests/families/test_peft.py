"""Adapters that PEFT has made: merged, trained further, and handed back to PEFT."""

import json
from pathlib import Path

import numpy as np
import pytest

from fp8train.runs.settings import load_config
from tests.families.made import load, logits, make
from tests.inference.test_bad_input import refused
from tests.pretrained import edit_json

pytestmark = pytest.mark.usefixtures("reference")

_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# Each one's base, and its settings.
ADAPTERS = {
    "all-linear": ("qwen3_5", {"target_modules": "all-linear", "use_rslora": True}),
    "fused": (
        "phi3",
        {"target_modules": ["qkv_proj", "o_proj"], "layers_to_transform": [1]}
        | {"rank_pattern": {"o_proj": 3}, "alpha_pattern": {"qkv_proj": 11}},
    ),
    "tied tables": ("smollm3", {"target_modules": ["embed_tokens", "v_proj"]}),
    "saved whole": (
        "olmo3",
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "k_norm"]},
    ),
    "token rows": ("smollm3", {"target_modules": ["up_proj"], "trainable_token_indices": [97, 5]}),
    "experts": ("gpt_oss", {"target_modules": ["k_proj"], "target_parameters": _EXPERTS}),
    "latent": ("deepseek_v3", {"target_modules": "all-linear"}),
    "tower": ("gemma3", {"target_modules": ["q_proj", "down_proj"]}),
}


def adapt(case):
    """Save a base as "base" and a trained adapter as "adapter". Returns their logits together."""
    import peft
    import torch

    (variant, settings), nested = ADAPTERS[case], case == "tower"
    make(Path("base"), variant, nested=nested)
    config = peft.LoraConfig(r=2, lora_alpha=6, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(load("base", nested=nested), config).eval()
    for name, x in model.named_parameters():
        if x.requires_grad and "vision" not in name:
            x.data += 0.1 * torch.randn_like(x)
    model.save_pretrained("adapter")
    return logits(model)


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_merges(cli, case):
    wanted, nested = adapt(case), case == "tower"
    assert np.abs(wanted - logits(load("base", nested=nested))).max() > 0.1
    outcome = cli("export", "adapter", "--out", "out")
    assert outcome.code == 0, outcome.err
    np.testing.assert_allclose(logits(load("out", nested=nested)), wanted, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["all-linear", "experts", "latent", "tower"])
def test_an_adapter_goes_on_training_and_returns_to_peft(cli, corpus, case):
    import peft

    wanted, nested = adapt(case), case == "tower"
    short = [f"data.path={corpus}", "steps=2", "batch_size=2", "seq_len=16", "mesh=1x1"]
    own = ["experiment=lora", "model.pretrained=adapter", "precision=fp32", "optimizer.lr=1e-4"]
    outcome = cli("train", *own, *short, "lora.tokens=[]", "model.remat=none", "run_dir=run")
    rank = 4 if case == "latent" else 2  # There PEFT doubles the rank of the experts' first weight.
    assert outcome.code == 0 and f"rank {rank} on" in outcome.out, outcome.err
    assert cli("export", "run", "--out", "merged").code == 0
    trained = logits(load("merged", nested=nested))
    base = logits(load("base", nested=nested))
    assert 1e-4 < np.median(np.abs(trained - wanted)) < 0.1 * np.median(np.abs(base - wanted))

    assert cli("export", "run", "--out", "again", "--adapter").code == 0
    named = json.loads(Path("again/adapter_config.json").read_text())["base_model_name_or_path"]
    model = peft.PeftModel.from_pretrained(load(named, nested=nested), "again")
    np.testing.assert_allclose(logits(model), trained, atol=1e-4)
    # PEFT's fused tensors have a higher rank, which does not grow with each round.
    assert load_config(["experiment=lora", "model.pretrained=again"]).lora.rank == rank


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"a_new_variant": {"k": 1}}, "a_new_variant"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "other"}, "do not fit other"),
    ],
)
def test_an_adapter_that_we_would_not_run_exactly(cli, changed, cause):
    adapt("fused")
    make(Path("other"), "phi3", num_key_value_heads=4)
    edit_json(Path("adapter/adapter_config.json"), **changed)
    refused(cli("generate", "adapter", "--prompt", "a"), cause)
    refused(cli("train", "model.pretrained=adapter", "lora.rank=4"), cause)
