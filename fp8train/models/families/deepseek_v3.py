"""DeepSeek-V3 and R1."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.config.parse import CountOrZero, convert
from fp8train.errors import UsageError
from fp8train.models.families.glm4_moe import Glm4Moe
from fp8train.models.family import Values, in_layer, register_family, without

_MODULES = {
    **{"q": "q_proj", "q_down": "q_a_proj", "q_norm": "q_a_layernorm", "q_up": "q_b_proj"},
    **{"kv_down": "kv_a_proj_with_mqa", "kv_norm": "kv_a_layernorm", "kv_up": "kv_b_proj"},
    "out": "o_proj",
}


class DeepseekV3(Glm4Moe):
    """Latent attention, and experts under a sigmoid router with groups."""

    architecture, model_type, once_remote = "DeepseekV3ForCausalLM", "deepseek_v3", True
    options: ClassVar = Glm4Moe.options | {"mixers": ["latent"]}
    keys: ClassVar = without(Glm4Moe.keys, "qk_norm") | {
        **{"kv_rank": "kv_lora_rank", "q_rank": "q_lora_rank", "out_bias": "attention_bias"},
        **{"rope_dims": "qk_rope_head_dim", "value_dim": "v_head_dim"},
        "rope_interleaved": "rope_interleave",
    }
    defaults: ClassVar = {
        **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
        **{"n_shared_experts": 1, "n_group": 8, "topk_group": 4, "first_k_dense_replace": 3},
        **{"routed_scaling_factor": 2.5, "norm_topk_prob": True, "max_position_embeddings": 4096},
        **{
            "kv_lora_rank": 512,
            "q_lora_rank": 1536,
            "rope_interleave": True,
            "attention_bias": False,
        },
        **{"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    }
    names: ClassVar = Glm4Moe.names | in_layer(
        latent_norm="input_layernorm",
        **{f"latent.{ours}": f"self_attn.{theirs}" for ours, theirs in _MODULES.items()},
    )
    implemented: ClassVar = Glm4Moe.implemented | {"partial_rotary_factor": (1,)}
    ignored = (*Glm4Moe.ignored, "qk_head_dim")

    def read(self, values: Values) -> dict[str, Any]:
        fields = super().read(values)
        if (count := fields["kv_heads"]) not in (None, fields["heads"]):
            raise UsageError(
                f"num_key_value_heads={count} must be num_attention_heads in latent attention."
            )
        still = convert(CountOrZero, values["qk_nope_head_dim"], "qk_nope_head_dim")
        return fields | {"head_dim": still + (fields["rope_dims"] or 0)}

    def write(self, model: ModelConfig) -> dict[str, Any]:
        still = (model.head_dim or 0) - (model.rope_dims or 0)
        return super().write(model) | {"head_dim": model.rope_dims, "qk_nope_head_dim": still}


register_family("deepseek_v3", DeepseekV3())
