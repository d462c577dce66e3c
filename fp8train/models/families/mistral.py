"""Mistral."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.models.family import Family, Values, refuse_mixed_layers, register_family


class Mistral(Family):
    """Llama with no biases, and with a sliding window in all layers or in none."""

    architecture, model_type = "MistralForCausalLM", "mistral"
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }
    towers: ClassVar = {"mistral3": "Mistral3ForConditionalGeneration"}

    def read(self, values: Values) -> dict[str, Any]:
        refuse_mixed_layers(values, slides=bool(values["sliding_window"]))
        return super().read(values) | {"sliding_window": values["sliding_window"]}

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {"sliding_window": model.sliding_window}


register_family("mistral", Mistral())
