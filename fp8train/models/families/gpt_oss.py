"""gpt-oss."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.models.family import (
    Family,
    Values,
    in_layer,
    layer_types,
    read_window,
    register_family,
)
from fp8train.models.hub_rope import ORIGINAL

_EXPERTS = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}


class GptOss(Family):
    """Attention sinks, a window in every other layer, and experts with biases and a clamp."""

    architecture, model_type = "GptOssForCausalLM", "gpt_oss"
    options: ClassVar = {"attention_sinks": True, "mlp_bias": True, "activation": "clamped_swiglu"}
    keys: ClassVar = {
        **dict.fromkeys(("qkv_bias", "out_bias"), "attention_bias"),
        **{key: key for key in ("swiglu_limit", "swiglu_alpha")},
        "experts": "num_local_experts",
        "experts_per_token": "num_experts_per_tok",
        "balance_loss": "router_aux_loss_coef",
    }
    defaults: ClassVar = {
        **{
            "head_dim": 64,
            "num_key_value_heads": 8,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
        },
        **{"max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "attention_bias": True},
        **{"sliding_window": 128, "layer_types": None, "rope_theta": 150_000},
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, ORIGINAL: 4096},
    }
    names: ClassVar = Family.names | in_layer(mlp__router="mlp.router")
    tensor_names: ClassVar = in_layer(
        attention__sinks="self_attn.sinks",
        mlp__logit_bias="mlp.router.bias",
        **{f"mlp.experts.{part}": f"mlp.experts.{name}" for part, name in _EXPERTS.items()},
        **{
            f"mlp.experts.{part}.bias": f"mlp.experts.{name}_bias"
            for part, name in _EXPERTS.items()
        },
    )
    layouts: ClassVar = dict.fromkeys(("_proj", "_proj_bias"), "interleaved")
    ignored = ("experts_per_token", "initial_context_length")  # They repeat other keys.

    def read(self, values: Values) -> dict[str, Any]:
        fields = super().read(values)
        usual = layer_types([layer % 2 == 0 for layer in range(int(fields["layers"]))])
        return fields | read_window(
            values["sliding_window"], values["layer_types"] or usual, len(usual)
        )

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {
            "sliding_window": model.sliding_window or self.defaults["sliding_window"],
            "layer_types": layer_types(model.slides),
            "router_aux_loss_coef": float(model.balance_weight),
        }


register_family("gpt_oss", GptOss())
