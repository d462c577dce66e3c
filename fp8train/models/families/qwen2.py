"""Qwen2 and Qwen2.5."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.config.parse import CountOrZero, convert
from fp8train.data.tokenizer_files import QWEN_WORDS
from fp8train.models.family import Family, Values, layer_types, read_window, register_family

NO_OUT_BIAS = "vLLM drops the bias of a Qwen3's output projection, in silence"


def split_otherwise(definition: Values, words: str, model: str) -> str | None:
    """Return the `tokenizer_fault` of a model on which `transformers` forces the regex `words`."""
    steps = (definition.get("pre_tokenizer") or {}).get("pretokenizers") or []
    found = [(x["type"], x.get("pattern"), bool(x.get("use_regex"))) for x in steps]
    if (
        found == [("Split", {"Regex": words}, False), ("ByteLevel", None, False)]
        and definition.get("normalizer") == {"type": "NFC"}
        and not definition["model"].get("ignore_merges")
    ):
        return None
    return f"`transformers` gives any {model} model Qwen's way to split text, and this has another"


class Qwen2(Family):
    """Llama with biases on Q, K and V. Some of its layers may have a sliding window."""

    architecture, model_type = "Qwen2ForCausalLM", "qwen2"
    defaults: ClassVar = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def read(self, values: Values) -> dict[str, Any]:
        fields = super().read(values) | {"qkv_bias": True}
        kinds, layers = values.get("layer_types"), int(fields["layers"])
        if kinds is None:
            first = convert(CountOrZero, values["max_window_layers"], "max_window_layers")
            kinds = layer_types([layer >= first for layer in range(layers)])
        window = values.get("use_sliding_window") and values["sliding_window"]
        return fields | read_window(window, kinds, layers)

    def tokenizer_fault(self, definition: Values) -> str | None:
        return split_otherwise(definition, QWEN_WORDS, "Qwen2")

    def serving_fault(self, model: ModelConfig) -> str | None:
        if len(set(model.slides)) > 1:
            return "vLLM refuses a Qwen that has a sliding window in only some layers"
        return NO_OUT_BIAS if model.out_bias else None

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {
            "sliding_window": model.sliding_window,
            "use_sliding_window": any(model.slides),
            "max_window_layers": [*model.slides, True].index(True),
            "layer_types": layer_types(model.slides),
        }


register_family("qwen2", Qwen2())
