"""GLM-4.7-Flash."""

from typing import Any, ClassVar, Literal

from fp8train.config.model import ModelConfig
from fp8train.config.parse import convert
from fp8train.errors import UsageError
from fp8train.models.families.deepseek_v3 import DeepseekV3
from fp8train.models.family import Values, register_family


class Glm4MoeLite(DeepseekV3):
    """DeepSeek-V3 with other defaults, in which any layer may be dense."""

    architecture, model_type, once_remote = "Glm4MoeLiteForCausalLM", "glm4_moe_lite", False
    defaults: ClassVar = DeepseekV3.defaults | {
        **{"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536},
        **{"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "mlp_layer_types": None},
        **{"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
        **{"rms_norm_eps": 1e-5, "max_position_embeddings": 202_752},
    }

    def dense_layers(self, values: Values, layers: int) -> list[int]:
        hint = tuple[Literal["dense", "sparse"], ...]
        kinds = convert(hint, values["mlp_layer_types"], "mlp_layer_types")
        if kinds and len(kinds) != layers:
            raise UsageError(
                f"mlp_layer_types has {len(kinds)} entries for {layers} layers. Repair it."
            )
        return [layer for layer, kind in enumerate(kinds or ["dense"]) if kind == "dense"]

    def write(self, model: ModelConfig) -> dict[str, Any]:
        sparse = [model.experts and n not in model.dense_layers for n in range(model.layers)]
        return super().write(model) | {
            "mlp_layer_types": ["sparse" if x else "dense" for x in sparse]
        }


register_family("glm4_moe_lite", Glm4MoeLite())
