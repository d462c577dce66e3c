"""Gemma 3's text models."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.errors import UsageError
from fp8train.models.family import Family, Values, in_layer, register_family, without
from fp8train.models.two_ropes import TwoRopes


class Gemma3(TwoRopes):
    """Norms on both sides of each branch, a GELU gate, and sliding layers with their own RoPE."""

    architecture, model_type = "Gemma3ForCausalLM", "gemma3_text"
    defaults: ClassVar = {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    options: ClassVar = {
        "activation": "gelu_tanh",
        **dict.fromkeys(("qk_norm", "post_norms", "norm_offset", "scale_embedding"), True),
    }
    names: ClassVar = Family.names | in_layer(
        attention_post_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_post_norm="post_feedforward_layernorm",
    )
    towers: ClassVar = {"gemma3": "Gemma3ForConditionalGeneration"}
    implemented: ClassVar = without(Family.implemented, "hidden_act") | {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (False,),
    }

    def read(self, values: Values) -> dict[str, Any]:
        return super().read(values) | {"query_scalar": values["query_pre_attn_scalar"]}

    def write(self, model: ModelConfig) -> dict[str, Any]:
        if model.width % model.heads:
            raise UsageError("`transformers` loads no Gemma whose heads do not divide its width.")
        values = super().write(model)
        return values | {
            "rope_local_base_freq": values["rope_parameters"]["sliding_attention"]["rope_theta"],
            "query_pre_attn_scalar": model.query_scalar or model.head_dim,
        }


register_family("gemma3", Gemma3())
