"""Hugging Face's config.json to a `ModelConfig` and back, through the model's family."""

import contextlib
from dataclasses import replace
from typing import Any

from fp8train.config.model import ModelConfig
from fp8train.config.parse import parse
from fp8train.errors import UsageError
from fp8train.hub import ModelFiles, read_json
from fp8train.models.family import FAMILIES, Family, Values
from fp8train.models.peft_files import PeftFiles
from fp8train.models.quantized import block_sizes
from fp8train.models.weight_files import has_own_head

# These are tried first for an export: more programs load them, and a plain model fits others too.
_COMMON = ("gemma3", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")


def pretrained_model(files: ModelFiles) -> ModelConfig:
    """Return the model that `files` describe. One that we would only approximate is refused."""
    if files.base:
        model = PeftFiles(files).around(_whole_model(files.base))
        return replace(model, pretrained=files.name)
    return _whole_model(files)


def _whole_model(files: ModelFiles) -> ModelConfig:
    path = files.find("config.json")
    if path is None:
        raise UsageError(
            f"{files.name} has no config.json, so it is not a Hugging Face model. "
            "Give a folder that `save_pretrained` wrote, or a Hub name."
            if files.folder
            else f"{files.name} is no folder here, and the Hub has no such model with a "
            "config.json. Check the name."
        )
    values = read_json(path)
    try:
        model = from_config_json(values)
    except UsageError as error:
        raise UsageError(f"the config.json of {files.name}: {error}") from None
    untied = False  # As in `transformers`, a head of its own outranks the config.
    if model.tie_embeddings and files.folder:
        with contextlib.suppress(UsageError):  # Whatever needs the weights says what is wrong.
            untied = has_own_head(files)
    return replace(model, pretrained=files.name, tie_embeddings=model.tie_embeddings and not untied)


def from_config_json(given: Values) -> ModelConfig:
    """Return the resolved model that a config.json describes."""
    quantization = given.get("quantization_config") or given.get("compression_config")
    name, family = family_of(given := text_config(given))
    block_sizes(quantization)  # It refuses a format that we cannot read.
    values = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, **family.defaults, **given}
    return parse(ModelConfig, family.read(values) | {"family": name}, "model").resolved(0)


def text_config(values: Values) -> Values:
    """Return the config of the text model that a config.json nests, or else that config itself."""
    kind, text = str(values.get("model_type")), values.get("text_config")
    if not isinstance(text, dict):
        return values
    for family in (FAMILIES.find(name, "model.family") for name in FAMILIES.names()):
        around = kind in family.towers and values.get("architectures") in (
            None,
            [family.towers[kind]],
        )
        # `transformers` takes a Mistral 3's text model for a Mistral, unless it says otherwise.
        inner = text.get("model_type", "mistral" if kind == "mistral3" else family.model_type)
        if around and inner == family.model_type:
            outer = {
                key: values[key] for key in ("tie_word_embeddings", "auto_map") if key in values
            }
            return text | outer | {"model_type": inner, "architectures": None}
    return values


def to_config_json(model: ModelConfig) -> dict[str, Any]:
    """Return a resolved model's config.json, in its own family or else the first that fits."""
    assert model.head_dim
    if model.head_dim % 2:
        raise UsageError(
            f"this model's heads have {model.head_dim} features, and the RoPE of `transformers` "
            "needs an even number. Only a model with an even model.head_dim can be exported."
        )
    for name in [model.family] if model.family else dict.fromkeys([*_COMMON, *FAMILIES.names()]):
        family = FAMILIES.find(name, "model.family")
        values = {"architectures": [family.architecture], "model_type": family.model_type}
        with contextlib.suppress(UsageError):  # It fits if nothing is lost there and back.
            values |= family.write(model)
            if _arithmetic(from_config_json(values)) == _arithmetic(model):
                return values
    raise UsageError(
        f"{model.family or 'no Hugging Face architecture'} {'lacks' if model.family else 'has'} "
        "this model's mix of sizes and layer options, so it cannot be exported."
    )


def family_of(values: Values) -> tuple[str, Family]:
    """Return the family that a config.json belongs to, with its name."""
    kind, named = values.get("model_type"), values.get("architectures")
    known = {name: FAMILIES.find(name, "model.family") for name in FAMILIES.names()}
    for name, family in known.items():
        stem = family.architecture.removesuffix("ForCausalLM")
        saved_as = ([family.architecture], [f"{stem}Model"], [f"{stem}TextModel"])
        if kind == family.model_type and (not named or named in saved_as):
            remote = str(values.get("auto_map"))
            if "AutoModel" in remote and not (
                family.once_remote and f".{family.architecture}'" in remote
            ):
                raise UsageError(
                    "its auto_map asks for the model's own remote code, which is never run. If it "
                    f"is a plain {family.architecture}, remove auto_map from a copy."
                )
            return name, family
    shown = named[0] if isinstance(named, list) and named else "its architecture"
    raise UsageError(
        f"{shown} (model_type={kind}) is not implemented. Use one of "
        f"{', '.join(family.architecture for family in known.values())}, or a plugin "
        "that registers its family."
    )


def _arithmetic(model: ModelConfig) -> tuple[Any, ...]:
    """Return the settings that decide a model's logits, in a form that can be compared."""
    window = model.sliding_window if any(model.slides) else None
    own = {"sliding_window": window, "query_scalar": model.query_scalar or model.head_dim}
    spelling = dict.fromkeys(("family", "full_attention_layers", "local_rope_theta", "mixers"))
    return model.identity() | own | spelling, model.slides, model.ropes, model.layer_mixers
