"""Turns what the user gave into a checked `Config`, with its parent and its pretrained model read.

The keys that a begun run, the data or the memory decide stay `blanks`, for `training.resolve`.
Needs no JAX.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from fp8train.config.changes import changes
from fp8train.config.combinations import check_combinations
from fp8train.config.compose import CONFIG_DIR, compose, explain_hydra_errors, shipped
from fp8train.config.given import Given, read_given
from fp8train.config.keys import FITTED, NOT_IDENTITY, Formerly, annotations, marked, without
from fp8train.config.lora import inherited_settings
from fp8train.config.mesh import MeshShape
from fp8train.config.model import ModelConfig
from fp8train.config.objectives import ObjectiveConfig
from fp8train.config.parse import convert, parse
from fp8train.config.plugins import load_plugins
from fp8train.config.registry import MIXERS, OBJECTIVES
from fp8train.config.schema import AUTO, Config
from fp8train.errors import UsageError, warn
from fp8train.hub import ModelFiles, local_path
from fp8train.models.family import FAMILIES
from fp8train.models.hub_config import pretrained_model
from fp8train.models.peft_files import PeftFiles
from fp8train.optim.registry import OPTIMIZERS
from fp8train.runs.extension import ROPE_KEYS, extended, within_context
from fp8train.runs.inherited import Heritage
from fp8train.runs.needs import require_plugins
from fp8train.tracking.tracker import TRACKERS

USUAL_BATCH, USUAL_LENGTH = 8, 512  # what `auto` starts from
# Each rate holds up to that width, and then falls in proportion.
_RATES = {"lora": (1e-3, 576), "finetune": (1e-4, 576), "scratch": (3e-3, 512)}
_TOY_WIDTH = 256  # Below it, the default rate stands.


def load_config(overrides: Sequence[str] = (), config_dir: str | None = None) -> Config:
    """Load the default config under `overrides`. `config_dir` adds a folder of the user's YAML."""
    return _read(*compose(overrides, config_dir))


def freeze(composed: DictConfig, overrides: Sequence[str], run_dir: str | None = None) -> Config:
    """Load the config of a job of `hydra.main`. Its sweep or scheduler may choose a `run_dir`."""
    return _read(composed, read_given(overrides, HydraConfig.get(), CONFIG_DIR), run_dir)


def _read(composed: DictConfig, given: Given, run_dir: str | None = None) -> Config:
    with explain_hydra_errors():
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    values["run_dir"] = run_dir or values.get("run_dir")
    load_plugins(convert(tuple[str, ...], values.get("plugins"), "plugins"))
    if isinstance(values["run_dir"], str):
        require_plugins(values["run_dir"])
    if values.get("mesh") is not None:
        values["mesh"] = str(MeshShape.parse(values["mesh"]))
    for key in ("model", "precision", "data", "optimizer", "objective", "lora"):
        if not isinstance(values.get(key), dict):
            convert(annotations(Config)[key], values.get(key), key)  # It refuses.
    OBJECTIVES.check(str(values["objective"].get("name", "next_token")), "objective.name")
    for mixer in convert(tuple[str, ...], values["model"].get("mixers"), "model.mixers"):
        MIXERS.check(mixer, "model.mixers")
    OPTIMIZERS.check(str(values["optimizer"].get("name", "adamw")), "optimizer.name")
    _drop_default_recipes_keys(values["precision"], given)

    heritage = Heritage.find(values, given)
    _complete_model(values, given, heritage)
    values["blanks"] = _take_blanks(values, given)
    config = parse(Config, values)
    if (
        config.objective.reads_examples
        and config.data.pack is None
        and "kind" not in values["model"]
    ):
        config = config.having({"data.pack": True})
    if isinstance(config.model, ModelConfig) and (config.model.pretrained or heritage):
        config = _as_trained(config, given, heritage)
    config = _with_rate(_with_adapters(config, given), given)
    for name in config.trackers:
        TRACKERS.check(name, "trackers")
    check_combinations(asdict(config))
    return config


def _drop_default_recipes_keys(precision: dict[str, Any], given: Given) -> None:
    """Where another recipe is named over the default one, drop the keys that were the default's."""
    default = shipped("precision")["fp8"]
    own = default.keys() - {"recipe", "dtype"}
    if precision.get("recipe") != default["recipe"] and own <= precision.keys():
        for key in own:
            if not (f"precision.{key}" in given or f"precision.{key}" in given.preset):
                del precision[key]


def _complete_model(values: dict[str, Any], given: Given, heritage: Heritage | None) -> None:
    """Fill in what the parent or the family says of the model, its adapters and its tokenizer."""
    model, data, lora = values["model"], values["data"], values["lora"]
    if heritage:
        heritage.fill(model, data)
        theirs = heritage.identity.get("lora")
        if theirs and (lora["rank"] or (values["branch_from"] and "lora.rank" not in given)):
            lora |= {key: x for key, x in inherited_settings(theirs).items() if lora[key] is None}
    elif model.get("family") is not None and not model.get("pretrained"):
        options = FAMILIES.find(str(model["family"]), "model.family").options
        model |= {key: x for key, x in options.items() if f"model.{key}" not in given}
    pretrained = model.get("pretrained")
    if data.get("tokenizer") in (None, pretrained):
        revision = f"@{model['revision']}" if pretrained and model.get("revision") else ""
        data["tokenizer"] = f"{pretrained or 'bytes'}{revision}"


def _take_blanks(values: dict[str, Any], given: Given) -> list[str]:
    """List the keys that the user left open. In `values`, each that is `auto` gets a stand-in."""
    blanks, defaults = [], list(marked(Config, Formerly))
    if sizes := [key for key in ("seq_len", "batch_size") if values.get(key) == AUTO]:
        unit = convert(annotations(Config)["accumulate"], values.get("accumulate", 1), "accumulate")
        stand_ins = {"seq_len": USUAL_LENGTH, "batch_size": max(USUAL_BATCH // unit, 1) * unit}
        values |= {key: stand_ins[key] for key in sizes}
        blanks += [AUTO, *sizes]
        defaults += [key for key in marked(Config, FITTED) if key not in stand_ins]
    elif not ("experiment" in given or "seq_len" in given or "kind" in values["model"]):
        defaults += ["seq_len", "accumulate"]  # The default length grows for a conversation.
    objective = ObjectiveConfig.variants.get(str(values["objective"].get("name")), ObjectiveConfig)
    if objective.accumulates and "accumulate" not in defaults:
        defaults.append("accumulate")
    if values["optimizer"].get("lr") == AUTO:
        values["optimizer"]["lr"] = 1.0
        blanks.append("optimizer.lr")
    if "kind" in values["model"]:
        defaults = [key for key in defaults if not key.startswith("model.")]
    return blanks + [key for key in defaults if key not in given]


def _as_trained(config: Config, given: Given, heritage: Heritage | None) -> Config:
    """Complete the model of a run that starts from trained weights, and hold it to its context."""
    asked = model = config.model
    assert isinstance(asked, ModelConfig) and isinstance(model, ModelConfig)
    spoken = [key for key in ROPE_KEYS if f"model.{key}" in given]
    spoken = [key for key in spoken if key != "context" or asked.context]
    if asked.pretrained:
        own = _as_pretrained(asked, given, spoken)
        changed = {key: getattr(asked, key) for key in spoken}
        model = replace(heritage.over(own) if heritage else own, **changed)
    first = heritage.model if heritage else own
    model = extended(model, first, spoken)
    if model != first and not heritage:  # A parent's differences are told at the run's start.
        differences = changes({"model": asdict(first)}, {"model": asdict(model)})
        warn(f"the model differs from {asked.source}: {'; '.join(differences)}", once=True)
    config = replace(config, model=model)
    if config.lora.rank and asked.pretrained and (files := ModelFiles(str(model.source))).base:
        config = _as_adapted(config, PeftFiles(files), given)
    return within_context(config, first, spoken, heritage.seq_len if heritage else 0)


def _as_pretrained(asked: ModelConfig, given: Given, free: Collection[str]) -> ModelConfig:
    """Read the model that `asked.pretrained` names. Only the `free` keys may contradict it."""
    if asked.revision and local_path(str(asked.pretrained)).exists():
        raise UsageError(
            f"model.revision is for the Hub, and {asked.pretrained} is local. Drop it."
        )
    ours = {key: value for key, value in asdict(asked).items() if value is not None}
    ours = without(ours, free)
    kept = {key: ours[key] for key in marked(ModelConfig, NOT_IDENTITY) if key in ours}
    model = replace(pretrained_model(ModelFiles(str(asked.source))), **kept)
    for name, theirs in asdict(model).items():
        key = f"model.{name}"
        if (key in given or key in given.preset) and ours.get(name, theirs) != theirs:
            raise UsageError(
                f"{key}={ours[name]} cannot apply to model.pretrained={asked.pretrained}, which "
                f"brings its own, {theirs}. Drop {key if key in given else 'the preset, model='}."
            )
    return model


def _as_adapted(config: Config, adapter: PeftFiles, given: Given) -> Config:
    """Take a PEFT adapter's rank, gain and sites, where the user has not set them."""
    own, model = adapter.settings, config.model
    if adapter.config.get("rank_pattern") and isinstance(model, ModelConfig):
        from fp8train.models.peft_adapter import PeftAdapter  # Only its tensors tell, through JAX.

        rank = max(PeftAdapter(adapter, model).rank(), own["rank"])
        own |= {"rank": rank, "alpha": own["alpha"] * rank / own["rank"]}
    own["sites"] = own["sites"] and tuple(own["sites"])
    if "lora.rank" in given.own:  # At a higher rank, it keeps its gain.
        own["alpha"] *= (config.lora.rank or 0) / own["rank"]
    return config.having({f"lora.{k}": x for k, x in own.items() if f"lora.{k}" not in given.own})


def _with_adapters(config: Config, given: Given) -> Config:
    """Put `lora.tokens` in order or leave it open, and take FP8 out over a bfloat16 base."""
    if config.lora.tokens is not None:
        config = config.having({"lora.tokens": tuple(sorted(set(config.lora.tokens))) or None})
    elif config.lora.rank:
        config = replace(config, blanks=(*config.blanks, "lora.tokens"))
    if config.lora.base != "bf16" or config.precision.get("recipe") == "wide":
        return config
    if any(key.partition(".")[0] == "precision" for key in given.own):
        warn("lora.base=bf16 is plain LoRA, with wide matmuls, so precision has no effect.")
    wide = "fp32" if config.precision.get("dtype") == "float32" else "bf16"
    return replace(config, precision=shipped("precision")[wide])  # FP8 would round the base again.


def _with_rate(config: Config, given: Given) -> Config:
    """Work out the rate from the model, if it is `auto`, or if the user has said nothing of it."""
    model, auto = config.model, "optimizer.lr" in config.blanks
    spoken = any(x in given for x in ("experiment", "optimizer", "optimizer.name", "optimizer.lr"))
    if not auto and (spoken or not isinstance(model, ModelConfig) or model.width < _TOY_WIDTH):
        return config
    tunes = getattr(model, "pretrained", None) or (
        config.init_from and (auto or getattr(model, "family", None))
    )
    rate, width = _RATES["lora" if config.lora.rank else "finetune" if tunes else "scratch"]
    rate *= config.objective.rate_share
    config = config.having({"optimizer.lr": float(f"{rate * min(width / model.width, 1):.2g}")})
    return replace(config, blanks=(*config.blanks, "optimizer.lr"))
