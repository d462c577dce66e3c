"""Settings of the newer families that we would not run exactly, or that cannot work."""

import json
import re

import pytest

from fp8train.errors import UsageError
from fp8train.models.hub_config import from_config_json, to_config_json
from fp8train.runs.settings import load_config
from fp8train.training.inputs import without_data
from tests.families.made import SIZES, VARIANTS
from tests.helpers import small_config


def config(variant, **changed):
    kind, own = VARIANTS[variant]
    return SIZES | own | {"model_type": kind} | changed


@pytest.mark.parametrize(
    ("variant", "changed"),
    [
        ("qwen3_5", {"attn_output_gate": False}),
        ("qwen3_5", {"residual_multiplier": 0.2}),
        ("qwen3_5", {"layer_types": ["mamba", "full_attention"]}),
        ("qwen3_5_moe", {"norm_topk_prob": False}),
        ("gemma4 shared", {"use_bidirectional_attention": "all"}),
        ("gemma4 shared", {"vocab_size_per_layer_input": 100}),
        ("gemma4 shared", {"per_layer_config": {"0": {"intermediate_size": 8}}}),
        ("gemma4 experts", {"attn_logit_softcapping": 50.0}),
        ("gpt_oss", {"partial_rotary_factor": 0.5}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"index_topk": 2048}),
        ("deepseek_v3", {"num_key_value_heads": 2}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}),
        ("phi3", {"resid_pdrop": 0.1}),
        ("smollm3", {"no_rope_layers": [1]}),
    ],
    ids=lambda x: x if isinstance(x, str) else next(iter(x)),
)
def test_an_entry_that_changes_the_arithmetic_is_refused_by_name(variant, changed):
    with pytest.raises(UsageError, match=next(iter(changed))):
        from_config_json(config(variant, **changed))


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_entry_of_a_wrong_kind_is_refused_or_has_no_effect(variant):
    written = to_config_json(from_config_json(config(variant)))
    for key in written.keys() - {"architectures", "model_type"}:
        for value in (None, "a", -1, [{}]):
            try:
                from_config_json(written | {key: value})
            except UsageError as error:
                assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("kv_rank=8", "unless model.mixers has latent"),
        ("mixers=[deltanet] deltanet_heads=3 deltanet_value_heads=4", "does not divide"),
        ("rope_dims=7", "an even number"),
        ("mixers=[attention,global_attention] shared_kv_layers=3", "no earlier layer"),
        ("experts=4 experts_per_token=3 expert_groups=2 groups_per_token=1", "must hold"),
        ("experts=4 experts_per_token=1 dense_layers=[0,1,2,3]", "every layer"),
        ("swiglu_limit=3", "clamped_swiglu"),
    ],
)
def test_sizes_that_cannot_work(settings, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        load_config([f"model.{setting}" for setting in settings.split()])


@pytest.mark.parametrize(
    ("preset", "billions", "architecture"),
    [
        ("qwen3_5_9b", 8.9, "Qwen3_5ForCausalLM"),
        ("gpt_oss_20b", 20.9, "GptOssForCausalLM"),
        ("deepseek_v3", 670.9, "DeepseekV3ForCausalLM"),
    ],
)
def test_a_preset_exports_and_its_config_alone_resolves(tmp_path, preset, billions, architecture):
    model = load_config([f"model={preset}", "model.context=4096"]).model.resolved(0)
    written = json.loads(json.dumps(to_config_json(model)))
    assert written["architectures"] == [architecture]
    (tmp_path / "config.json").write_text(json.dumps(written))
    found = without_data(load_config([f"model.pretrained={tmp_path}"])).model
    assert round(found.matrix_parameters / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ([], "llama"),
        (["model.qk_norm=true"], "qwen3"),
        (["model.qkv_bias=true"], "qwen2"),
        (["model.sliding_window=8"], "mistral"),
        (["model=tiny_moe"], "mixtral"),
    ],
)
def test_a_plain_model_exports_as_a_common_family_though_others_fit(settings, kind):
    assert to_config_json(small_config(*settings).model)["model_type"] == kind
