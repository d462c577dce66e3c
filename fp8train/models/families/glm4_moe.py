"""GLM-4.5 and its successors."""

import re
from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.config.parse import CountOrZero, convert
from fp8train.models.families.mixtral import expert_names
from fp8train.models.family import Family, Values, in_layer, mlp_names, register_family, without

_OF_EXPERTS = {
    "experts": "n_routed_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_width": "moe_intermediate_size",
    "dense_width": "intermediate_size",
    "expert_groups": "n_group",
    "groups_per_token": "topk_group",
    "gate_scale": "routed_scaling_factor",
}


class Glm4Moe(Family):
    """DeepSeek's experts behind some dense layers, and attention with RoPE on half of each head."""

    architecture, model_type = "Glm4MoeForCausalLM", "glm4_moe"
    options: ClassVar = {"sigmoid_router": True, "router_bias": True}
    keys: ClassVar = _OF_EXPERTS | {"qkv_bias": "attention_bias", "qk_norm": "use_qk_norm"}
    defaults: ClassVar = {
        **{"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408},
        **dict.fromkeys(("n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"), 1),
        **{"routed_scaling_factor": 1.0, "norm_topk_prob": True, "rms_norm_eps": 1e-5},
        **{"num_key_value_heads": 8, "max_position_embeddings": 131_072},
        **{"attention_bias": False, "use_qk_norm": False, "partial_rotary_factor": 0.5},
    }
    names: ClassVar = (
        Family.names | expert_names("mlp") | mlp_names("mlp.shared", "mlp.shared_experts")
    )
    tensor_names: ClassVar = in_layer(mlp__bias="mlp.gate.e_score_correction_bias")
    implemented: ClassVar = without(Family.implemented, "partial_rotary_factor") | {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    }
    ignored: ClassVar[tuple[str, ...]] = (
        "num_nextn_predict_layers",
        "ep_size",
        "aux_loss_alpha",
        "seq_aux",
    )

    def dense_layers(self, values: Values, layers: int) -> list[int]:
        first = convert(CountOrZero, values["first_k_dense_replace"], "first_k_dense_replace")
        return list(range(min(first, layers)))

    def read(self, values: Values) -> dict[str, Any]:
        fields = super().read(values)
        if len(dense := self.dense_layers(values, int(fields["layers"]))) == fields["layers"]:
            return without(fields, *_OF_EXPERTS, *Glm4Moe.options)
        shared = convert(CountOrZero, values["n_shared_experts"], "n_shared_experts")
        fields |= {"dense_layers": dense, "raw_gates": not values["norm_topk_prob"]}
        # A pretrained router's bias stays as it is, as in `transformers`.
        fields |= {"shared_width": shared * (fields["expert_width"] or 0) or None, "bias_rate": 0}
        unused = ["dense_width"] * (not dense) + ["gate_scale"] * (fields["gate_scale"] == 1)
        unused += ["expert_groups", "groups_per_token"] * (fields["expert_groups"] == 1)
        return without(fields, *unused)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        values = {
            k: x for k, x in super().write(model).items() if x is not None or k == "q_lora_rank"
        }
        return (
            {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
            | values
            | {
                "intermediate_size": model.dense_width or model.mlp_width,
                "first_k_dense_replace": len(model.dense_layers) if model.experts else model.layers,
                "n_shared_experts": (model.shared_width or 0) // (model.expert_width or 1),
                "norm_topk_prob": not model.raw_gates,
                "num_nextn_predict_layers": 0,
            }
        )

    def carries(self, model: ModelConfig, tensor: str) -> bool:
        """The layers past the last are for multi-token prediction."""
        layer = re.match(r"model\.layers\.([0-9]{1,9})\.", tensor)
        return bool(layer and int(layer[1]) >= model.layers)


register_family("glm4_moe", Glm4Moe())
