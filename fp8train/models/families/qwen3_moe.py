"""Qwen3's mixtures of experts."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.models.families.mixtral import Mixtral, expert_names
from fp8train.models.families.qwen2 import NO_OUT_BIAS
from fp8train.models.family import Family, Values, register_family


class Qwen3Moe(Mixtral):
    """Qwen3's attention, with a window in all layers or in none, and experts in every layer."""

    architecture, model_type = "Qwen3MoeForCausalLM", "qwen3_moe"
    count_key, width_key = "num_experts", "moe_intermediate_size"
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "attention_bias": False,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    names: ClassVar = {**Family.names, **expert_names("mlp")}
    implemented: ClassVar = {
        **Family.implemented,
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    }

    def read(self, values: Values) -> dict[str, Any]:
        window = values["sliding_window"] if values.get("use_sliding_window") else None
        count = values.get("num_local_experts", values["num_experts"])  # as version 5 writes it
        values = {**values, "sliding_window": window, "num_experts": count}
        own = dict.fromkeys(("qkv_bias", "out_bias"), values["attention_bias"])
        own |= {"qk_norm": True, "raw_gates": not values["norm_topk_prob"]}
        return super().read(values) | own

    def serving_fault(self, model: ModelConfig) -> str | None:
        return NO_OUT_BIAS if model.out_bias else None

    def write(self, model: ModelConfig) -> dict[str, Any]:
        own = {"use_sliding_window": any(model.slides), "attention_bias": model.out_bias}
        own["norm_topk_prob"] = not model.raw_gates
        return super().write(model) | own


register_family("qwen3_moe", Qwen3Moe())
