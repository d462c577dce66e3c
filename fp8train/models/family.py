"""`Family`: one of Hugging Face's architectures, in terms of our transformer. Needs no JAX."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from fp8train.config.keys import annotations
from fp8train.config.limits import Features, Heads, Layers, Vocabulary, Width
from fp8train.config.model import ModelConfig
from fp8train.config.parse import Positive, convert
from fp8train.config.registry import Registry
from fp8train.config.rope import Rope
from fp8train.errors import UsageError
from fp8train.models import hub_rope

Values = Mapping[str, Any]
TensorLayout = Literal["convolution", "interleaved"]
"""Channels x 1 x taps; or inputs by outputs, in which the rows of several parts alternate."""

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
_REQUIRED = {
    "layers": Layers,
    "width": Width,
    "heads": Heads,
    "mlp_width": Features,
    "vocab_size": Vocabulary,
}
_LayerTypes = tuple[Literal["full_attention", "sliding_attention"], ...]
# The entries that change no model's logits on text: its provenance, and settings of generation.
_BOOKKEEPING = re.compile(
    r"_.*|.*token_(id|index)s?|.*version|.*dtype|.*mtp.*|(unsloth|transformers|mrope|return_dict).*"
    r"|architectures|model_(type|name)|auto_map|(quantization|compression)_config|rope_(scaling|parameters)"
    r"|initializer_range|use_cache|cache_implementation|gradient_checkpointing|pretraining_tp"
    r"|output_(attentions|hidden_states|router_logits|scores)|id2label|label2id|problem_type"
    r"|max_length|num_(beams|beam_groups|return_sequences)|do_sample|temperature|top_[kp]|typical_p|.*_penalty"
)


class Family:
    """Maps an architecture's config.json and tensor names to ours. The defaults are Llama's."""

    architecture: ClassVar[str]  # such as "LlamaForCausalLM"
    model_type: ClassVar[str]
    defaults: ClassVar[dict[str, Any]] = {}  # what `transformers` takes a missing key for
    options: ClassVar[
        dict[str, Any]
    ] = {}  # the `model` keys that it always has; `model.family` sets them
    keys: ClassVar[dict[str, str]] = {}  # further `model` keys, each with theirs of the same value
    # Each of our stored modules', with {} for the layer, and another for any expert. Those that
    # have the same name lie in one tensor, in this order.
    names: ClassVar[dict[str, str]] = {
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
    tensor_names: ClassVar[dict[str, str]] = {}  # of those that are no module's weight or bias
    layouts: ClassVar[Mapping[str, "TensorLayout"]] = {}  # by the end of a tensor's name
    towers: ClassVar[Mapping[str, str]] = {}  # each model_type that nests it, with its architecture
    once_remote: ClassVar[bool] = False  # whether its auto_map names what `transformers` now has
    adapters_by_expert: ClassVar[bool] = False  # whether PEFT's files name each expert
    # The keys that change nothing. If given, any key that the family does not know is refused.
    ignored: ClassVar[tuple[str, ...] | None] = None
    # The keys that change the arithmetic, and the values for which ours is exact.
    implemented: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu", "swish"),
        "attention_dropout": (0,),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "use_mrope": (False,),
        "is_causal": (True,),
        "rope_type": ("default", "llama3", "linear", "yarn"),
        "dual_chunk_attention_config": (),
        "attention_chunk_size": (),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "clip_qkv": (),
    }

    def read(self, values: Values) -> dict[str, Any]:
        """Return the `model` section for a config.json, in which `defaults` have been filled in."""
        rope = hub_rope.rope_settings(values, self.defaults.get("rope_parameters"))
        for key, value in {**values, **rope}.items():
            if value is not None and value not in self.implemented.get(key, (value,)):
                allowed = " or ".join(map(str, self.implemented[key]))
                shown = key if isinstance(value, dict) else f"{key}={value}"
                raise UsageError(
                    f"{shown} is not implemented. Use a model with {allowed or 'no such setting'}."
                )
        self._refuse_unknown({**values, **rope})
        for key, hint in _REQUIRED.items():
            convert(hint, values.get(_KEYS[key]), _KEYS[key])
        fields = {ours: values.get(theirs) for ours, theirs in _KEYS.items()}
        for ours, theirs in self.keys.items():
            fields[ours] = convert(annotations(ModelConfig)[ours], values.get(theirs), theirs)
        share = rope.get("partial_rotary_factor", values.get("partial_rotary_factor"))
        if share not in (None, 1):
            dim = fields["head_dim"] or values["hidden_size"] // values["num_attention_heads"]
            dim = convert(Width, dim, "head_dim")
            fields["rope_dims"] = int(dim * convert(Positive, share, "partial_rotary_factor"))
        ropes = hub_rope.read_rope(rope, values, latent="kv_rank" in self.keys)
        return fields | ropes | dict(self.options)

    def _refuse_unknown(self, values: Values) -> None:
        if self.ignored is None:
            return
        known = {*_KEYS.values(), *self.keys.values(), *hub_rope.KEYS}
        known.update(self.defaults, self.implemented, self.ignored)
        for key, value in values.items():
            if value and key not in known and not _BOOKKEEPING.fullmatch(key):
                raise UsageError(
                    f"{key} is not implemented, and may change the arithmetic. If it does not, "
                    "remove it from a copy."
                )

    def carries(self, model: ModelConfig, tensor: str) -> bool:
        """Say whether a tensor that the text model does not use belongs to it all the same."""
        return False

    def tokenizer_fault(self, definition: Values) -> str | None:
        """Say why `transformers` would not take this tokenizer.json as it is, or return None."""
        return None

    def serving_fault(self, model: ModelConfig) -> str | None:
        """Say why vLLM would refuse or misread the export of this model, or return None."""
        return None

    def write(self, model: ModelConfig) -> dict[str, Any]:
        """Return a resolved model's config.json, with the keys of `transformers` 4 and 5."""
        values = {theirs: getattr(model, ours) for ours, theirs in {**_KEYS, **self.keys}.items()}
        activations = self.implemented.keys() & {"hidden_act", "hidden_activation"}
        values |= {key: self.implemented[key][0] for key in activations}
        rope = hub_rope.write_rope(Rope(model.rope_theta, model.rope_scaling))
        if "partial_rotary_factor" not in self.implemented and model.head_dim:
            share = (model.rope_dims or model.head_dim) / model.head_dim
            values["partial_rotary_factor"] = rope["partial_rotary_factor"] = share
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


def repeating(mixers: Sequence[str]) -> list[str]:
    """Return the shortest `model.mixers` that gives each layer its mixer.

    >>> repeating("aabaaba")
    ['a', 'a', 'b']
    """
    sizes = range(1, len(mixers) + 1)
    return list(mixers[: next(n for n in sizes if mixers[n:] == mixers[: len(mixers) - n])])


def in_layer(**modules: str) -> dict[str, str]:
    """Spell out `names` within a layer. In a keyword, two underscores stand for a dot.

    >>> in_layer(mlp__gate="mlp.w1")
    {'layers.mlp.gate': 'model.layers.{}.mlp.w1'}
    """
    return {f"layers.{k.replace('__', '.')}": f"model.layers.{{}}.{x}" for k, x in modules.items()}


def mlp_names(ours: str, theirs: str, *projections: str) -> dict[str, str]:
    """Return the `names` of an MLP within a layer. Its `projections` are by default Llama's."""
    own = zip(
        ("gate", "up", "down"), projections or ("gate_proj", "up_proj", "down_proj"), strict=True
    )
    return in_layer(**{f"{ours}.{part}": f"{theirs}.{name}" for part, name in own})


def without(settings: Values, *keys: str) -> dict[str, Any]:
    return {key: x for key, x in settings.items() if key not in keys}
