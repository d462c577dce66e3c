"""`TwoRopes`: a family whose sliding layers may have another RoPE than its full ones."""

from typing import Any, ClassVar

from fp8train.config.model import ModelConfig
from fp8train.config.parse import Count, convert
from fp8train.errors import UsageError
from fp8train.models.family import Family, Values, layer_types, read_window
from fp8train.models.hub_rope import write_rope


class TwoRopes(Family):
    """Its `defaults` have sliding_window, sliding_window_pattern and rope_local_base_freq."""

    keys: ClassVar = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}

    def kinds(self, values: Values, layers: int) -> Any:
        """Return its `layer_types`."""
        if (given := values.get("layer_types")) is not None:
            return given
        every = convert(Count, values["sliding_window_pattern"], "sliding_window_pattern")
        return layer_types([(layer + 1) % every > 0 for layer in range(layers)])

    def read(self, values: Values) -> dict[str, Any]:
        # `transformers` 5 nests RoPE's settings by the kind of layer, and 4 has keys for each.
        given = values.get("rope_parameters") or self.defaults.get("rope_parameters") or {}
        nested = convert(dict[str, dict[str, Any] | None], given, "rope_parameters")
        scaling = convert(dict[str, Any], values.get("rope_scaling") or {}, "rope_scaling")
        full = {"rope_type": None} | (nested.get("full_attention") or {}) | scaling
        full.pop("truncate", None)  # `transformers` looks for it only where nothing is nested.
        fields = super().read({**values, "rope_scaling": full})
        sliding = {"rope_type": None} | (nested.get("sliding_attention") or {})
        own = {"rope_scaling": sliding, "rope_theta": values["rope_local_base_freq"]}
        local, layers = super().read({**values, **own}), int(fields["layers"])
        window = read_window(values["sliding_window"], self.kinds(values, layers), layers)
        if window and local != fields:
            if "rope_scaling" in local:
                raise UsageError("a RoPE scaling of the sliding layers alone is not implemented.")
            window["local_rope_theta"] = local["rope_theta"]
        return fields | window

    def write(self, model: ModelConfig) -> dict[str, Any]:
        values = super().write(model)
        local = model.ropes[model.slides.index(True) if any(model.slides) else 0]
        ropes = {
            "full_attention": values["rope_parameters"],
            "sliding_attention": write_rope(local),
        }
        return values | {
            "rope_parameters": ropes,
            "sliding_window": model.sliding_window or self.defaults["sliding_window"],
            "layer_types": layer_types(model.slides),
        }
