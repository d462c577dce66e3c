"""Gemma 3's text models."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.config.parse import Count, convert
from fp8train.errors import UsageError
from fp8train.models.family import (
    Family,
    Values,
    layer_types,
    read_window,
    register_family,
    write_rope,
)


class Gemma3(Family):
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
    names: ClassVar = {
        **Family.names,
        "layers.attention_post_norm": "model.layers.{}.post_attention_layernorm",
        "layers.mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
        "layers.mlp_post_norm": "model.layers.{}.post_feedforward_layernorm",
    }
    implemented: ClassVar = {
        **{key: allowed for key, allowed in Family.implemented.items() if key != "hidden_act"},
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (False,),
    }

    def read(self, values: Values) -> dict[str, Any]:
        # `transformers` 5 nests RoPE's settings by the kind of layer, and 4 has keys for each.
        nested = convert(
            dict[str, dict[str, Any] | None], values.get("rope_parameters") or {}, "rope_parameters"
        )
        scaling = convert(dict[str, Any], values.get("rope_scaling") or {}, "rope_scaling")
        full = (nested.get("full_attention") or {}) | scaling
        fields = super().read({**values, "rope_scaling": full, "rope_parameters": None})
        sliding = {"rope_scaling": nested.get("sliding_attention"), "rope_parameters": None}
        local = super().read({**values, **sliding, "rope_theta": values["rope_local_base_freq"]})

        layers, kinds = int(fields["layers"]), values.get("layer_types")
        if kinds is None:
            every = convert(Count, values["sliding_window_pattern"], "sliding_window_pattern")
            kinds = layer_types([(layer + 1) % every > 0 for layer in range(layers)])
        window = read_window(values["sliding_window"], kinds, layers)
        if window and local != fields:
            if "rope_scaling" in local:
                raise UsageError("a RoPE scaling of the sliding layers alone is not implemented.")
            window["local_rope_theta"] = local["rope_theta"]
        biases = dict.fromkeys(("qkv_bias", "out_bias"), values["attention_bias"])
        return fields | window | biases | {"query_scalar": values["query_pre_attn_scalar"]}

    def write(self, model: ModelConfig) -> dict[str, Any]:
        if model.width % model.heads:
            raise UsageError("`transformers` loads no Gemma whose heads do not divide its width.")
        values = super().write(model)
        local = model.ropes[model.slides.index(True) if any(model.slides) else 0]
        return values | {
            "rope_parameters": {
                "full_attention": values["rope_parameters"],
                "sliding_attention": write_rope(local),
            },
            "rope_local_base_freq": local.theta,
            "sliding_window": model.sliding_window or self.defaults["sliding_window"],
            "layer_types": layer_types(model.slides),
            "query_pre_attn_scalar": model.query_scalar or model.head_dim,
            "attention_bias": model.out_bias,
        }


register_family("gemma3", Gemma3())
