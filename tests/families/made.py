"""Tiny random models of each family, which `transformers` itself makes and saves."""

import json

from fp8train.data.tokenizer import ByteTokenizer
from tests.helpers import prose

TOKENS = list(prose(72).encode())  # more than one of DeltaNet's chunks
SIZES = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
SIZES |= {"eos_token_id": 255, "bos_token_id": None, "pad_token_id": None}

_YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 8.0}
_YARN |= {"original_max_position_embeddings": 16}
_DELTA = {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "full_attention_interval": 2}
_SPARSE = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
_LATENT = _SPARSE | {"num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 20}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 6, "v_head_dim": 10}
_GEMMA = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5}
_GEMMA |= {"vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 0}
_TWO = ["sliding_attention", "full_attention"]
_LONG = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [1.5, 4.0, 9.0], "rope_theta": 30.0}

# Between them, a family's variants have each setting of its config both ways.
VARIANTS = {
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _DELTA
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
        | {"shared_expert_intermediate_size": 20, "tie_word_embeddings": True}
        | {"linear_num_value_heads": 2, "linear_value_head_dim": 6, "linear_conv_kernel_dim": 3}
        | {"attention_bias": True, "layer_types": ["full_attention", "linear_attention"]}
        | {"rope_parameters": _YARN | {"partial_rotary_factor": 0.5}},
    ),
    "gemma4 shared": (
        "gemma4_text",
        _GEMMA
        | {"num_hidden_layers": 4, "layer_types": _TWO * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 6}
        | {"final_logit_softcapping": 3.0},
    ),
    "gemma4 experts": (
        "gemma4_text",
        _GEMMA
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 12, "tie_word_embeddings": False, "pad_token_id": 0},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}
        | {"intermediate_size": 64, "swiglu_limit": 1.0, "swiglu_alpha": 1.3}
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT
        | {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        | {"rope_parameters": _YARN | {"mscale": 1.5, "mscale_all_dim": 0.8}},
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        _LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "v_head_dim": 16}
        | {"mlp_layer_types": ["sparse", "dense"], "norm_topk_prob": False},
    ),
    "glm4_moe": (
        "glm4_moe",
        _SPARSE
        | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True, "num_hidden_layers": 1}
        | {"first_k_dense_replace": 0},
    ),
    "phi3": (
        "phi3",
        {"sliding_window": 20, "original_max_position_embeddings": 14}
        | {"rope_parameters": _LONG | {"rope_type": "longrope", "partial_rotary_factor": 0.75}},
    ),
    "olmo3": (
        "olmo3",
        {"layer_types": _TWO, "sliding_window": 5}
        | {"rope_parameters": {"full_attention": _YARN, "sliding_attention": {"rope_theta": 9.0}}},
    ),
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5}
        | {"mlp_bias": True},
    ),
    "ministral3": (
        "ministral3",
        {"head_dim": 8, "num_hidden_layers": 1}
        | {
            "rope_parameters": _YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
        },
    ),
}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWENS = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWENS |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
# Each model that nests a text model: its model_type, its text's, and its tower's settings.
NESTED = {
    "qwen3_5": ("qwen3_5", VARIANTS["qwen3_5"], _QWENS),
    "qwen3_5_moe": ("qwen3_5_moe", VARIANTS["qwen3_5_moe"], _QWENS),
    "gemma4": (
        "gemma4",
        VARIANTS["gemma4 experts"],
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    ),
    "gemma3": ("gemma3", ("gemma3_text", {"head_dim": 8, "num_hidden_layers": 1}), _VISION),
    "mistral3": ("mistral3", VARIANTS["ministral3"], _VISION | {"model_type": "pixtral"}),
}


def make(folder, variant, *, nested=False, **changed):
    """Save a model whose every tensor moves its logits, with a byte tokenizer."""
    import torch
    import transformers

    outer, (kind, own), vision = NESTED[variant] if nested else (None, VARIANTS[variant], None)
    settings = json.loads(json.dumps(SIZES | own | changed))
    config = transformers.AutoConfig.for_model(kind, **settings)
    if nested:
        parts = {"text_config": config.to_dict(), "vision_config": dict(vision)}
        tied = {"tie_word_embeddings": config.tie_word_embeddings}
        config = transformers.AutoConfig.for_model(outer, **parts, **tied)
    torch.manual_seed(0)
    model = _loader(nested).from_config(config)
    for name, x in model.state_dict().items():
        x.copy_(("norm" in name or "scal" in name) + 0.25 * torch.randn_like(x.float()))
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(ByteTokenizer().definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    return model.eval()


def load(folder, *, nested=False):
    """Load a folder in `transformers`, which must use each of its tensors, and lack none."""
    model, report = _loader(nested).from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def logits(model, tokens=TOKENS):
    import torch

    return model(input_ids=torch.tensor([tokens])).logits[0].detach().numpy()


def _loader(nested):
    import transformers

    return transformers.AutoModelForImageTextToText if nested else transformers.AutoModelForCausalLM
