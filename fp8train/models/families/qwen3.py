"""Qwen3."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.models.families.qwen2 import Qwen2
from fp8train.models.family import Values, register_family


class Qwen3(Qwen2):
    """Qwen2 with QK norm, and with biases on all of attention's projections or on none."""

    architecture, model_type = "Qwen3ForCausalLM", "qwen3"
    defaults: ClassVar = {**Qwen2.defaults, "head_dim": 128, "attention_bias": False}

    def read(self, values: Values) -> dict[str, Any]:
        biases = dict.fromkeys(("qkv_bias", "out_bias"), values["attention_bias"])
        return super().read(values) | biases | {"qk_norm": True}

    def tokenizer_fault(self, definition: Values) -> None:
        """`transformers` takes a Qwen3 model's tokenizer as it is."""

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {"attention_bias": model.out_bias}


register_family("qwen3", Qwen3())
