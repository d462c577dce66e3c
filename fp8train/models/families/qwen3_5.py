"""The text model of Qwen3.5, whose architecture Qwen3.6 and 3.8 have too."""

from typing import Any, ClassVar, Literal

from fp8train.config.model import ModelConfig
from fp8train.config.parse import Count, convert
from fp8train.data.tokenizer_files import QWEN_WORDS
from fp8train.errors import UsageError
from fp8train.models.families.qwen2 import split_otherwise
from fp8train.models.family import Family, Values, in_layer, register_family, repeating, without

_MIXERS = {"linear_attention": "deltanet", "full_attention": "attention"}
_SIZES = {  # Our key, theirs, and its default.
    "deltanet_heads": ("linear_num_key_heads", 16),
    "deltanet_value_heads": ("linear_num_value_heads", 32),
    "deltanet_dim": ("linear_key_head_dim", 128),
    "deltanet_value_dim": ("linear_value_head_dim", 128),
    "deltanet_conv": ("linear_conv_kernel_dim", 4),
}
_MODULES = {
    **dict.fromkeys("qkv", "in_proj_qkv"),
    **dict.fromkeys(("q_conv", "k_conv", "v_conv"), "conv1d"),
    **{
        "z": "in_proj_z",
        "decay": "in_proj_a",
        "rate": "in_proj_b",
        "norm": "norm",
        "out": "out_proj",
    },
}
# Qwen2's, in which a combining mark counts as a letter.
_WORDS = QWEN_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")


class Qwen35(Family):
    """Gated DeltaNet in most layers. The others have attention with a gate and a partial RoPE."""

    architecture, model_type = "Qwen3_5ForCausalLM", "qwen3_5_text"
    options: ClassVar = dict.fromkeys(("qk_norm", "norm_offset", "attention_gate"), True)
    keys: ClassVar = {
        **dict.fromkeys(("qkv_bias", "out_bias"), "attention_bias"),
        **{ours: theirs for ours, (theirs, _) in _SIZES.items()},
    }
    defaults: ClassVar = dict(_SIZES.values()) | {
        **{"head_dim": 256, "num_key_value_heads": 4, "max_position_embeddings": 32_768},
        **{"attention_bias": False, "partial_rotary_factor": 0.25},
        **{"layer_types": None, "full_attention_interval": 4},
    }
    names: ClassVar = Family.names | in_layer(
        deltanet_norm="input_layernorm",
        **{f"deltanet.{ours}": f"linear_attn.{theirs}" for ours, theirs in _MODULES.items()},
    )
    tensor_names: ClassVar = in_layer(
        deltanet__decay_scale="linear_attn.A_log", deltanet__decay_bias="linear_attn.dt_bias"
    )
    layouts: ClassVar = {"conv1d.weight": "convolution"}
    towers: ClassVar = {"qwen3_5": "Qwen3_5ForConditionalGeneration"}
    implemented: ClassVar = without(Family.implemented, "partial_rotary_factor") | {
        "attn_output_gate": (True,),
        "output_gate_type": ("swish", "silu"),
        "mlp_only_layers": ([],),
    }
    ignored = ()

    def read(self, values: Values) -> dict[str, Any]:
        fields = super().read(values)
        every = convert(Count, values["full_attention_interval"], "full_attention_interval")
        usual = [[*_MIXERS][(n + 1) % every == 0] for n in range(int(fields["layers"]))]
        hint = tuple[Literal["linear_attention", "full_attention"], ...]
        if len(kinds := convert(hint, values["layer_types"], "layer_types") or usual) != len(usual):
            raise UsageError(
                f"layer_types has {len(kinds)} entries for {len(usual)} layers. Repair it."
            )
        fields["mixers"] = repeating([_MIXERS[kind] for kind in kinds])
        unused = [*_SIZES] * ("linear_attention" not in kinds)
        return without(fields, *unused, *["attention_gate"] * ("full_attention" not in kinds))

    def write(self, model: ModelConfig) -> dict[str, Any]:
        kinds = [[*_MIXERS][mixer != "deltanet"] for mixer in model.layer_mixers]
        return {k: x for k, x in super().write(model).items() if x is not None} | {
            "layer_types": kinds
        }

    def carries(self, model: ModelConfig, tensor: str) -> bool:
        return tensor.startswith(("mtp.", "model.visual."))

    def tokenizer_fault(self, definition: Values) -> str | None:
        return split_otherwise(definition, _WORDS, "Qwen3.5")


register_family("qwen3_5", Qwen35())
