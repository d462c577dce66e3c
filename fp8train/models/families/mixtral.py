"""Mixtral."""

from typing import Any, ClassVar

from fp8train.config.limits import Features
from fp8train.config.model import ModelConfig
from fp8train.config.parse import Count, convert
from fp8train.errors import UsageError
from fp8train.models.families.mistral import Mistral
from fp8train.models.family import Values, in_layer, mlp_names, register_family


def expert_names(module: str, *projections: str) -> dict[str, str]:
    """Return the `names` of a router and its experts, in the layer's `module`."""
    experts = mlp_names("mlp.experts", f"{module}.experts.{{}}", *projections)
    return in_layer(mlp__router=f"{module}.gate") | experts


class Mixtral(Mistral):
    """Mistral with a mixture of experts in each layer."""

    architecture, model_type = "MixtralForCausalLM", "mixtral"
    count_key, width_key = "num_local_experts", "intermediate_size"  # of its experts
    defaults: ClassVar = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    names: ClassVar = {**Mistral.names, **expert_names("block_sparse_moe", "w1", "w3", "w2")}
    towers: ClassVar = {}
    adapters_by_expert = True
    implemented: ClassVar = {**Mistral.implemented, "router_jitter_noise": (0,)}

    def read(self, values: Values) -> dict[str, Any]:
        fields, chosen = super().read(values), "num_experts_per_tok"
        inner = convert(Features, values[self.width_key], self.width_key)
        return fields | {
            "experts": convert(Count, values[self.count_key], self.count_key),
            "experts_per_token": convert(Count, values[chosen], chosen),
            "expert_width": inner,
            "mlp_width": inner,
            "balance_loss": values.get("router_aux_loss_coef"),
        }

    def write(self, model: ModelConfig) -> dict[str, Any]:
        if not model.experts:
            raise UsageError("this family's layers are mixtures of experts.")
        own: dict[str, Any] = {self.count_key: model.experts, self.width_key: model.expert_width}
        own |= {} if model.balance_loss is None else {"router_aux_loss_coef": model.balance_loss}
        return super().write(model) | own | {"num_experts_per_tok": model.experts_per_token}


register_family("mixtral", Mixtral())
