"""The text model of Gemma 4."""

import re
from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.config.parse import convert
from fp8train.errors import UsageError
from fp8train.models.families.gemma3 import Gemma3
from fp8train.models.family import Values, in_layer, mlp_names, register_family, repeating, without
from fp8train.models.two_ropes import TwoRopes

_ATTENTION = {k: x for k, x in Gemma3.names.items() if k.startswith("layers.attention")}
_ATTENTION |= in_layer(attention__query="self_attn.q_proj")
_OF_EXPERTS = {
    "experts": "num_experts",
    "experts_per_token": "top_k_experts",
    "expert_width": "moe_intermediate_size",
    "shared_width": "intermediate_size",
}
_ZERO_IF_OFF = {
    "shared_kv_layers": "num_kv_shared_layers",
    "layer_embedding_width": "hidden_size_per_layer_input",
}


class Gemma4(TwoRopes):
    """Gemma 3 with larger heads in its full layers, and a norm on V.

    By size it also has shared keys and values, embeddings for each layer, or experts.
    """

    architecture, model_type = "Gemma4ForCausalLM", "gemma4_text"
    options: ClassVar = without(Gemma3.options, "norm_offset") | {
        "value_norm": True,
        "layer_scale": True,
        "query_scalar": 1,
    }
    keys: ClassVar = (
        TwoRopes.keys
        | _OF_EXPERTS
        | {
            "logit_cap": "final_logit_softcapping",
            "global_keys_as_values": "attention_k_eq_v",
            "shared_kv_double_mlp": "use_double_wide_mlp",
        }
    )
    defaults: ClassVar = without(Gemma3.defaults, "query_pre_attn_scalar") | {
        **dict.fromkeys(("attention_k_eq_v", "use_double_wide_mlp", "enable_moe_block"), False),
        **dict.fromkeys(("layer_types", "num_global_key_value_heads", "per_layer_config")),
        **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 262_144),
        **{"sliding_window": 512, "global_head_dim": 512},
        **{"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0},
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        },
    }
    names: ClassVar = {
        **Gemma3.names,
        **_ATTENTION,
        **{k.replace("attention", "global_attention"): x for k, x in _ATTENTION.items()},
        **mlp_names("mlp.double", "mlp"),
        **mlp_names("mlp.shared", "mlp"),
        **in_layer(
            mlp__router="router.proj",
            mlp__experts_norm="pre_feedforward_layernorm_2",
            mlp__shared_post_norm="post_feedforward_layernorm_1",
            mlp__experts_post_norm="post_feedforward_layernorm_2",
            layer_input__gate="per_layer_input_gate",
            layer_input__out="per_layer_projection",
            layer_input__norm="post_per_layer_input_norm",
        ),
        "layer_embedding.table": "model.embed_tokens_per_layer",
        "layer_embedding.projection": "model.per_layer_model_projection",
        "layer_embedding.norm": "model.per_layer_projection_norm",
    }
    tensor_names: ClassVar = {
        **mlp_names("mlp.experts", "experts", "gate_up_proj", "gate_up_proj", "down_proj"),
        **in_layer(scale="layer_scalar", mlp__expert_gains="router.per_expert_scale"),
        **in_layer(mlp__router_norm__weight="router.scale"),
    }
    towers: ClassVar = {"gemma4": "Gemma4ForConditionalGeneration"}
    implemented: ClassVar = without(Gemma3.implemented, "final_logit_softcapping") | {
        "use_bidirectional_attention": (False, "vision"),
        "rope_type": (*Gemma3.implemented["rope_type"], "proportional"),
    }
    ignored = ("expert_intermediate_size",)

    def kinds(self, values: Values, layers: int) -> Any:
        kinds = convert(tuple[str, ...], super().kinds(values, layers), "layer_types")
        return [*kinds[:-1], "full_attention"]  # as `transformers` forces it

    def read(self, values: Values) -> dict[str, Any]:
        fields = super().read(values)
        fields |= {ours: values[theirs] or None for ours, theirs in _ZERO_IF_OFF.items()}
        full = [kind == "full_attention" for kind in self.kinds(values, fields["layers"])]
        fields["mixers"] = repeating(["global_attention" if x else "attention" for x in full])
        fields["shared_kv_double_mlp"] &= bool(fields["shared_kv_layers"])
        if (
            fields["layer_embedding_width"]
            and values["vocab_size_per_layer_input"] != values["vocab_size"]
        ):
            raise UsageError(
                "a vocab_size_per_layer_input other than vocab_size is not implemented."
            )
        fields |= _global_sizes(values, full)
        return (
            fields | {"expert_norms": True}
            if values["enable_moe_block"]
            else without(fields, *_OF_EXPERTS)
        )

    def write(self, model: ModelConfig) -> dict[str, Any]:
        values = without(super().write(model), "rope_scaling", "rope_theta")
        values |= {theirs: getattr(model, ours) or 0 for ours, theirs in _ZERO_IF_OFF.items()}
        if not model.global_keys_as_values and model.global_kv_heads != model.kv_heads:
            own = {"head_dim": model.global_head_dim, "num_key_value_heads": model.global_kv_heads}
            values["per_layer_config"] = {str(n): own for n, x in enumerate(model.slides) if not x}
        return values | {
            "intermediate_size": model.shared_width or model.mlp_width,
            "enable_moe_block": bool(model.experts),
            "vocab_size_per_layer_input": model.vocab_size,
            "global_head_dim": model.global_head_dim,
            "num_global_key_value_heads": model.global_kv_heads,
        }

    def carries(self, model: ModelConfig, tensor: str) -> bool:
        """The published files have keys and values for the layers that take another's."""
        layer = re.match(r"model\.layers\.([0-9]{1,9})\.self_attn\.[kv]_(proj|norm)\.", tensor)
        return bool(layer and 0 < model.layers - int(layer[1]) <= (model.shared_kv_layers or 0))


def _global_sizes(values: Values, full: list[bool]) -> dict[str, Any]:
    """Read the full layers' sizes. `transformers` saves them for each layer."""
    heads = values["num_global_key_value_heads"] if values["attention_k_eq_v"] else None
    own = {"head_dim": values["global_head_dim"], "num_key_value_heads": heads}
    if (given := values["per_layer_config"]) is not None:
        given = convert(dict[str, dict[str, Any]], given, "per_layer_config")
        by_layer = {name.lstrip("0"): x for name, x in given.items() if x}
        each = [by_layer.get(str(layer or ""), {}) for layer in range(len(full))]
        if each[-1].keys() - own.keys() or each != [each[-1] if x else {} for x in full]:
            raise UsageError(
                "per_layer_config is implemented only with one head_dim and num_key_value_heads, "
                "for all layers of full attention."
            )
        own = each[-1]
    return {
        "global_head_dim": own.get("head_dim"),
        "global_kv_heads": own.get("num_key_value_heads"),
    }


register_family("gemma4", Gemma4())
