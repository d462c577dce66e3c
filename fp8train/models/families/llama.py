"""Llama 2 and 3, and models built like them, such as SmolLM2."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.errors import UsageError
from fp8train.models.family import Family, Values, refuse_mixed_layers, register_family


class Llama(Family):
    """The plain transformer. It may have biases, in attention and in the MLP."""

    architecture, model_type = "LlamaForCausalLM", "llama"
    defaults: ClassVar = {
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "mlp_bias": False,
    }

    def read(self, values: Values) -> dict[str, Any]:
        if values.get("sliding_window"):
            raise UsageError("sliding_window is not implemented for model_type=llama. Remove it.")
        refuse_mixed_layers(values, slides=False)
        biases = dict.fromkeys(("qkv_bias", "out_bias"), values["attention_bias"])
        return super().read(values) | biases | {"mlp_bias": values["mlp_bias"]}

    def write(self, model: ModelConfig) -> dict[str, Any]:
        if model.width % model.heads:
            raise UsageError("`transformers` loads no Llama whose heads do not divide its width.")
        return super().write(model) | {"attention_bias": model.out_bias, "mlp_bias": model.mlp_bias}


register_family("llama", Llama())
