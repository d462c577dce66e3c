"""SmolLM3."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.config.parse import Count, CountOrZero, convert
from fp8train.errors import UsageError
from fp8train.models.family import Family, Values, layer_types, read_window, register_family


class SmolLM3(Family):
    """Llama with no RoPE in some layers, which may then have a sliding window."""

    architecture, model_type = "SmolLM3ForCausalLM", "smollm3"
    keys: ClassVar = {
        "qkv_bias": "attention_bias",
        "out_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
    }
    defaults: ClassVar = {
        **dict.fromkeys(("no_rope_layers", "layer_types", "sliding_window")),
        **dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window"), False),
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
    }
    ignored = ("max_window_layers",)

    def read(self, values: Values) -> dict[str, Any]:
        fields = super().read(values)
        layers = int(fields["layers"])
        # Despite its name, that list has a 1 for each layer that does rotate.
        rotates = convert(tuple[CountOrZero, ...], values["no_rope_layers"], "no_rope_layers")
        if not rotates:
            every = convert(Count, values["no_rope_layer_interval"], "no_rope_layer_interval")
            rotates = [(layer + 1) % every for layer in range(layers)]
        if len(rotates) < layers:
            raise UsageError(
                f"no_rope_layers has {len(rotates)} entries for {layers} layers. Repair it."
            )
        still = [layer for layer in range(layers) if not rotates[layer]]
        usual = layer_types([values["use_sliding_window"] and n in still for n in range(layers)])
        window = read_window(values["sliding_window"], values["layer_types"] or usual, layers)
        return fields | window | {"no_rope_layers": still}

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {
            "no_rope_layers": [int(n not in model.no_rope_layers) for n in range(model.layers)],
            "sliding_window": model.sliding_window,
            "use_sliding_window": any(model.slides),
            "layer_types": layer_types(model.slides),
        }


register_family("smollm3", SmolLM3())
