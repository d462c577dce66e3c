"""`Family`: one of Hugging Face's architectures, in terms of our transformer. Needs no JAX."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar, Literal

from fp8train.config.limits import Features, Heads, Layers, Vocabulary, Width
from fp8train.config.model import ModelConfig
from fp8train.config.parse import Count, Positive, convert
from fp8train.config.registry import Registry
from fp8train.config.rope import SCALINGS, Rope, yarn_gain
from fp8train.errors import UsageError

Values = Mapping[str, Any]

# Our key, and theirs.
_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "context": "max_position_embeddings",
}
_ROPE_KEYS = {"original_context": "original_max_position_embeddings"}  # where they differ
_REQUIRED = {
    "layers": Layers,
    "width": Width,
    "heads": Heads,
    "mlp_width": Features,
    "vocab_size": Vocabulary,
}
_LayerTypes = tuple[Literal["full_attention", "sliding_attention"], ...]


class Family:
    """Maps an architecture's config.json and tensor names to ours. The defaults are Llama's."""

    architecture: ClassVar[str]  # such as "LlamaForCausalLM"
    model_type: ClassVar[str]
    defaults: ClassVar[Values] = {}  # what `transformers` takes a missing key for
    options: ClassVar[Values] = {}  # the `model` keys that it always has; `model.family` sets them
    names: ClassVar[Mapping[str, str]] = {  # each of our stored modules', with {} for the layer
        "embedding": "model.embed_tokens",
        "layers.attention_norm": "model.layers.{}.input_layernorm",
        "layers.attention.q": "model.layers.{}.self_attn.q_proj",
        "layers.attention.k": "model.layers.{}.self_attn.k_proj",
        "layers.attention.v": "model.layers.{}.self_attn.v_proj",
        "layers.attention.out": "model.layers.{}.self_attn.o_proj",
        "layers.attention.q_norm": "model.layers.{}.self_attn.q_norm",
        "layers.attention.k_norm": "model.layers.{}.self_attn.k_norm",
        "layers.mlp_norm": "model.layers.{}.post_attention_layernorm",
        "layers.mlp.gate": "model.layers.{}.mlp.gate_proj",
        "layers.mlp.up": "model.layers.{}.mlp.up_proj",
        "layers.mlp.down": "model.layers.{}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    }
    # The keys that change the arithmetic, and the values for which ours is exact.
    implemented: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu", "swish"),
        "attention_dropout": (0,),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "use_mrope": (False,),
        "is_causal": (True,),
        "rope_type": ("default", *SCALINGS),
        "dual_chunk_attention_config": (),
        "attention_chunk_size": (),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "clip_qkv": (),
    }

    def read(self, values: Values) -> dict[str, Any]:
        """Return the `model` section for a config.json, in which `defaults` have been filled in."""
        rope = _rope(values)
        for key, value in {**values, **rope}.items():
            if value is not None and value not in self.implemented.get(key, (value,)):
                allowed = " or ".join(map(str, self.implemented[key]))
                shown = key if isinstance(value, dict) else f"{key}={value}"
                raise UsageError(
                    f"{shown} is not implemented. Use a model with {allowed or 'no such setting'}."
                )
        for key, hint in _REQUIRED.items():
            convert(hint, values.get(_KEYS[key]), _KEYS[key])
        fields = {ours: values.get(theirs) for ours, theirs in _KEYS.items()}
        return fields | _read_rope(rope, values) | dict(self.options)

    def tokenizer_fault(self, definition: Values) -> str | None:
        """Say why `transformers` would not take this tokenizer.json as it is, or return None."""
        return None

    def serving_fault(self, model: ModelConfig) -> str | None:
        """Say why vLLM would refuse or misread the export of this model, or return None."""
        return None

    def write(self, model: ModelConfig) -> dict[str, Any]:
        """Return a resolved model's config.json, with the keys of `transformers` 4 and 5."""
        values = {theirs: getattr(model, ours) for ours, theirs in _KEYS.items()}
        activations = self.implemented.keys() & {"hidden_act", "hidden_activation"}
        values |= {key: self.implemented[key][0] for key in activations}
        rope = write_rope(Rope(model.rope_theta, model.rope_scaling))
        values |= {"rope_theta": model.rope_theta, "rope_parameters": rope}
        return values | ({"rope_scaling": rope} if model.rope_scaling else {})


FAMILIES = Registry[Family]("family", "models.families", Family)


def register_family(name: str, family: Family) -> None:
    """Let models of `family` be imported and exported, and `model.family=NAME` select it."""
    FAMILIES.add(name, family)


def read_window(window: Any, kinds: Any, layers: int) -> dict[str, Any]:
    """Return the `model` keys for a sliding window, given `layer_types` as `kinds`."""
    kinds = convert(_LayerTypes, kinds, "layer_types")
    if len(kinds) != layers:
        raise UsageError(f"layer_types has {len(kinds)} entries for {layers} layers. Repair it.")
    full = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
    slides = window and len(full) < layers
    return {"sliding_window": window, "full_attention_layers": full} if slides else {}


def refuse_mixed_layers(values: Values, *, slides: bool) -> None:
    """Refuse `layer_types` that say otherwise than that all layers slide, or that none does."""
    kinds = convert(tuple[str, ...], values.get("layer_types"), "layer_types")
    if set(kinds) - set(layer_types([slides])):
        raise UsageError(
            f"layer_types is not implemented for model_type={values['model_type']}. Remove it."
        )


def layer_types(slides: list[bool]) -> list[str]:
    """Return Hugging Face's name for each layer's kind of attention."""
    return ["sliding_attention" if own else "full_attention" for own in slides]


def write_rope(rope: Rope) -> dict[str, Any]:
    """Return Hugging Face's `rope_parameters` for one kind of layer."""
    scaling = asdict(rope.scaling) if rope.scaling else {}
    given = {_ROPE_KEYS.get(key, key): x for key, x in scaling.items() if x is not None}
    return {"rope_type": given.pop("kind", "default"), "rope_theta": rope.theta, **given}


def _read_rope(rope: Values, values: Values) -> dict[str, Any]:
    """Return the `model` keys for these `rope_parameters`, of the config.json `values`."""
    kind, theta = rope["rope_type"], rope.get("rope_theta", values.get("rope_theta", 10_000.0))
    if kind == "default":
        return {"rope_theta": theta}
    context, original = values.get("max_position_embeddings"), _ROPE_KEYS["original_context"]
    rope = {**rope, original: values.get(original) or rope.get(original) or context}
    keys = ("factor", *SCALINGS[kind][0], *SCALINGS[kind][1])
    scaling = {key: rope.get(_ROPE_KEYS.get(key, key)) for key in keys} | {"kind": kind}
    if kind == "yarn" and scaling["factor"] is None:
        longest = convert(Count, context, "max_position_embeddings")
        scaling["factor"] = longest / convert(Count, rope[original], original)
    weights: Any = [rope.get(key) for key in ("mscale", "mscale_all_dim")]
    if kind == "yarn" and all(weights) and not scaling["attention_factor"]:
        by, *own = (convert(Positive, x, "YaRN's factor") for x in (scaling["factor"], *weights))
        scaling["attention_factor"] = yarn_gain(by, own[0]) / yarn_gain(by, own[1])
    return {"rope_theta": theta, "rope_scaling": scaling}


def _rope(values: Values) -> dict[str, Any]:
    """Read RoPE's settings: rope_scaling in `transformers` 4, and rope_parameters in 5."""
    rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise UsageError("RoPE's settings must be one flat object, the same for every layer.")
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}
