"""Phi-3, Phi-3.5 and Phi-4."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.models.families.mistral import Mistral
from fp8train.models.family import Family, Values, in_layer, mlp_names, register_family, without
from fp8train.models.hub_rope import ORIGINAL, rope_settings


class Phi3(Mistral):
    """Mistral with fused tensors, RoPE on a part of each head, and LongRoPE."""

    architecture, model_type, once_remote = "Phi3ForCausalLM", "phi3", True
    defaults: ClassVar = {
        **dict.fromkeys(("max_position_embeddings", ORIGINAL), 4096),
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    names: ClassVar = {
        **Family.names,
        **in_layer(**{f"attention.{part}": "self_attn.qkv_proj" for part in "qkv"}),
        **mlp_names("mlp", "mlp", "gate_up_proj", "gate_up_proj", "down_proj"),
    }
    towers: ClassVar = {}
    implemented: ClassVar = without(Family.implemented, "partial_rotary_factor") | {
        **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), (False,)),
        **dict.fromkeys(("resid_pdrop", "embd_pdrop"), (0,)),
        **dict.fromkeys(("full_attn_mod", "interpolate_factor"), (1,)),
        "rope_type": ("default", "longrope"),
    }
    ignored = ()

    def read(self, values: Values) -> dict[str, Any]:
        if (rope := rope_settings(values))["rope_type"] in ("su", "yarn"):  # LongRoPE's first names
            values = {**values, "rope_scaling": rope | {"rope_type": "longrope"}}
        return super().read(values)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        original = model.rope_scaling and model.rope_scaling.original_context
        return super().write(model) | {ORIGINAL: original or model.context}


register_family("phi3", Phi3())
