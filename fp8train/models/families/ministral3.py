"""Ministral 3."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.errors import UsageError
from fp8train.models.families.mistral import Mistral
from fp8train.models.family import Values, register_family
from fp8train.models.hub_rope import ORIGINAL, rope_settings

_GROWTH = "llama_4_scaling_beta"


class Ministral3(Mistral):
    """Mistral whose queries grow with their position, once past the original context."""

    architecture, model_type = "Ministral3ForCausalLM", "ministral3"
    defaults: ClassVar = Mistral.defaults | {
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "layer_types": None,
        _GROWTH: None,
        "rope_parameters": {
            **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "attention_factor": 1},
            **{ORIGINAL: 16_384, _GROWTH: 0.1},
        },
    }
    ignored = ()

    def read(self, values: Values) -> dict[str, Any]:
        rope = rope_settings(values, self.defaults["rope_parameters"])
        span = rope.get(ORIGINAL) or values["max_position_embeddings"]
        own = (
            {"query_growth": rope[_GROWTH], "query_growth_span": span} if rope.get(_GROWTH) else {}
        )
        return super().read(values) | own

    def write(self, model: ModelConfig) -> dict[str, Any]:
        if not (model.query_growth or model.family):
            raise UsageError("it is a plain Mistral.")
        values = super().write(model)
        values["rope_parameters"][_GROWTH] = model.query_growth or 0.0
        values["rope_parameters"].setdefault(ORIGINAL, model.query_growth_span or model.context)
        return values


register_family("ministral3", Ministral3())
