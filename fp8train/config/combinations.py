"""The table of features that do not work together, each pair with the message that refuses it.

A feature is a key that is on ("lora.rank"), a key's value or one of them ("kernels=pallas",
"seq_len!=1"), or a `Trait` of the recipe. Any pair that is not listed works.
"""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from fp8train.config.data import DataConfig
from fp8train.config.mesh import MeshShape
from fp8train.errors import UsageError


class Trait(enum.Enum):
    """What a recipe does. A plugin's recipe has these too, so no row names a recipe."""

    TRANSFORMS_STEP = enum.auto()  # It must see every operation of the step.
    HOLDS_STATE = enum.auto()  # It keeps the weights and the optimizer's state in its own form.
    ROUNDS_TWICE = enum.auto()  # One FP8 copy of a weight does not serve both of its passes.
    RULE_TRANSFORMS_STEP = enum.auto()  # A rule of `per_layer` names a recipe that does.
    RULE_IN_FP8 = enum.auto()


Traits = Mapping[Trait, Callable[[], Any]]
"""For each trait, a function that names what has it, or returns something false."""

_MLP, _MUON, _LORA = "model.kind=mlp", "optimizer.name=muon", "lora.rank"
_FOR_TEXT = (
    *(f"data.{k}!={x}" for k, x in asdict(DataConfig()).items() if k not in ("path", "cache_dir")),
    *("seq_len!=1", "eval.prompt", "unroll", "tokens", "kernels=pallas", "precision.fp8_head"),
)
_BEYOND_SCALIFY = {
    "model.mixers=deltanet": "DeltaNet's state",
    "model.kv_rank": "latent attention",
    "model.attention_sinks": "attention sinks",
    "model.shared_kv_layers": "keys and values that layers share",
    "model.layer_embedding_width": "the layers' own embeddings",
}
_BEYOND_EXAMPLES = {
    "data.pack=False": "scores only the answers, which takes packed rows",
    "data.text_field": "reads a row's fields by their usual names",
    "model.z_loss": "has no term for the logits' size",
    "model.expert_capacity": "compares passes in which no token may be dropped",
}
_NO_RULE = (
    "{} cannot work: scalify transforms the whole step, so it is no recipe for a layer, and under "
    "it a layer can only be made wide. Use precision:bf16 in the rule."
)

# A message's {} stands for what has the second feature.
REFUSALS: dict[tuple[str | Trait, str | Trait], str] = {
    (_MLP, _LORA): "lora.rank adapts a language model, and model=mlp is none. Drop it.",
    (_MLP, "objective.name!=next_token"): "model=mlp has an objective of its own. Drop objective.",
    (_MLP, _MUON): "Muon trains a transformer's blocks, and model=mlp has none. Drop it.",
    **{
        (_MLP, x): f"{x.partition('!')[0]} is for text, and model=mlp reads images. Drop it."
        for x in _FOR_TEXT
    },
    **{
        (key, Trait.TRANSFORMS_STEP): f"{{}} has no scales for {what}. Use precision=fp8."
        for key, what in _BEYOND_SCALIFY.items()
    },
    **{
        (f"objective.name={name}", Trait.TRANSFORMS_STEP): (
            f"objective={name} does not work under {{}}. Use precision=fp8."
        )
        for name in ("dpo", "distill", "grpo")
    },
    **{
        (f"objective.name={name}", key): f"objective={name} {why}. Drop {key.partition('=')[0]}."
        for name in ("dpo", "grpo")
        for key, why in _BEYOND_EXAMPLES.items()
    },
    ("model.experts", Trait.TRANSFORMS_STEP): (
        "the recipe {} cannot serve experts, which need scales of their own. Use precision=fp8, "
        "fp8_block or bf16."
    ),
    (_MUON, Trait.TRANSFORMS_STEP): (
        "optimizer=muon does not work under {}, which has no scales for its iteration. Use "
        "precision=fp8, or optimizer=adamw."
    ),
    **{
        (key, Trait.HOLDS_STATE): (
            f"{key} does not work under {{}}, which holds the optimizer's state in a form of its "
            "own. Drop one of the two."
        )
        for key in ("optimizer.offload", "optimizer.compact")
    },
    ("optimizer.compact", "optimizer.offload"): (
        "optimizer.compact and optimizer.offload are two ways to hold the optimizer's state. Drop "
        "the offload: a compact state takes less of the GPU's memory, and no time for transfers."
    ),
    (_LORA, Trait.ROUNDS_TWICE): (
        "the recipe {} cannot use a one-byte base: one FP8 copy of a weight does not serve both of "
        "its passes. With lora.rank, use precision=fp8, fp8_current, fp8_block or bf16."
    ),
    (_MLP, "mesh.context!=1"): 'model=mlp has no rows to split. Move "context" to "data" in mesh.',
    ("mesh.context!=1", Trait.TRANSFORMS_STEP): (
        '{} has no scales for what crosses the mesh axis "context". Use precision=fp8.'
    ),
    ("kernels=pallas", Trait.TRANSFORMS_STEP): "kernels=pallas does not serve {}. Use kernels=xla.",
    **{
        (key, Trait.TRANSFORMS_STEP): f"{key} does not work under {{}}. Drop it."
        for key in ("precision.fp8_head", "precision.bf16_reduction")
    },
    ("precision.per_layer", Trait.RULE_TRANSFORMS_STEP): _NO_RULE,
    (Trait.TRANSFORMS_STEP, Trait.RULE_IN_FP8): _NO_RULE,
}


def check_combinations(settings: Mapping[str, Any], traits: Traits | None = None) -> None:
    """Refuse the first pair in `REFUSALS` that `settings`, some of a config's sections, have.

    Only a recipe that is built can give its `traits`, and that takes JAX. Until then, those of
    scalify are known by its name.
    """
    settings = {**settings, "mesh": MeshShape.parse(settings.get("mesh") or "1x1")._asdict()}
    if traits is None:
        known = (Trait.TRANSFORMS_STEP, Trait.HOLDS_STATE, Trait.ROUNDS_TWICE)
        is_scalify = settings.get("precision", {}).get("recipe") == "scalify"
        traits = dict.fromkeys(known if is_scalify else (), lambda: "scalify")

    def has(feature: str | Trait) -> Any:
        if isinstance(feature, Trait):
            return feature in traits and traits[feature]()
        key, *comparison = re.split("(!?=)", feature)
        section, _, name = key.rpartition(".")
        value = (settings.get(section, {}) if section else settings).get(name)
        spelt = map(str, value if isinstance(value, list | tuple) else [value])
        return (comparison[1] in spelt) == (comparison[0] == "=") if comparison else value

    for (first, second), message in REFUSALS.items():
        if has(first) and (named := has(second)):
            raise UsageError(message.format(named))
