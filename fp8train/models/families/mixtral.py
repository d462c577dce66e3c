"""Mixtral."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.models.families.mistral import Mistral
from fp8train.models.family import (
    Values,
    expert_names,
    read_experts,
    register_family,
    write_experts,
)

_SIZES = ("num_local_experts", "intermediate_size")


class Mixtral(Mistral):
    """Mistral with a mixture of experts in each layer."""

    architecture, model_type = "MixtralForCausalLM", "mixtral"
    defaults: ClassVar = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    names: ClassVar = {**Mistral.names, **expert_names("block_sparse_moe", "w1", "w3", "w2")}
    implemented: ClassVar = {**Mistral.implemented, "router_jitter_noise": (0,)}

    def read(self, values: Values) -> dict[str, Any]:
        return super().read(values) | read_experts(values, *_SIZES)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | write_experts(model, *_SIZES)


register_family("mixtral", Mixtral())
