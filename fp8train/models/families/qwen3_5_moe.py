"""The text model of Qwen3.5's mixtures of experts."""

from typing import ClassVar

from fp8train.models.families.mixtral import expert_names
from fp8train.models.families.qwen3_5 import Qwen35
from fp8train.models.family import in_layer, mlp_names, register_family


class Qwen35Moe(Qwen35):
    """Qwen3.5 with experts in every layer, beside a shared one that has a gate."""

    architecture, model_type = "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text"
    options: ClassVar = Qwen35.options | {"shared_gate": True}
    keys: ClassVar = Qwen35.keys | {
        "experts": "num_experts",
        "experts_per_token": "num_experts_per_tok",
        "expert_width": "moe_intermediate_size",
        "shared_width": "shared_expert_intermediate_size",
        "balance_loss": "router_aux_loss_coef",
    }
    defaults: ClassVar = Qwen35.defaults | {
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 512),
        "intermediate_size": 512,  # No layer has that MLP.
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
    names: ClassVar = {
        **Qwen35.names,
        **expert_names("mlp"),
        **mlp_names("mlp.shared", "mlp.shared_expert"),
        **in_layer(mlp__shared_gate="mlp.shared_expert_gate"),
    }
    towers: ClassVar = {"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}
    implemented: ClassVar = Qwen35.implemented | {
        "norm_topk_prob": (True,),
        "decoder_sparse_step": (1,),
    }


register_family("qwen3_5_moe", Qwen35Moe())
