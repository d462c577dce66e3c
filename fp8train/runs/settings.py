"""From a command line to a checked `Config`, with what its names stand for. Needs no JAX."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from fp8train.config.blanks import take_blanks, with_rate
from fp8train.config.combinations import check_combinations
from fp8train.config.compose import compose, explain_hydra_errors, shipped
from fp8train.config.mesh import MeshShape
from fp8train.config.model import ModelConfig
from fp8train.config.parse import convert, parse
from fp8train.config.plugins import load_plugins
from fp8train.config.schema import Config
from fp8train.errors import UsageError
from fp8train.hub import ModelFiles, local_path
from fp8train.models.family import FAMILIES
from fp8train.models.hub_config import pretrained_model
from fp8train.optim.registry import OPTIMIZERS
from fp8train.runs.inherited import Heritage
from fp8train.runs.needs import require_plugins
from fp8train.tracking.tracker import TRACKERS

log = logging.getLogger(__name__)


def load_config(overrides: Sequence[str] = (), config_dir: str | None = None) -> Config:
    """The default config under `overrides`. `config_dir` adds a folder of the user's own YAML."""
    return freeze(compose(overrides, config_dir), overrides)


def freeze(
    composed: DictConfig, overrides: Sequence[str] = (), run_dir: str | None = None
) -> Config:
    """Load the plugins, and validate what Hydra composed. No `DictConfig` travels further.

    `run_dir` is the folder of a run for which its sweep or its scheduler has chosen one.
    """
    with explain_hydra_errors():
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    values["run_dir"] = run_dir or values.get("run_dir")
    typed = {override.lstrip("+").partition("=")[0] for override in overrides}
    load_plugins(convert(tuple[str, ...], values.get("plugins"), "plugins"))
    if isinstance(values["run_dir"], str):
        require_plugins(values["run_dir"])
    if values.get("mesh") is not None:
        values["mesh"] = str(MeshShape.parse(values["mesh"]))
    sections = (values.get(key) for key in ("data", "model", "optimizer", "precision"))
    data, model, optimizer, precision = (x if isinstance(x, dict) else {} for x in sections)
    OPTIMIZERS.check(str(optimizer.get("name", "adamw")), "optimizer.name")
    _drop_inherited(precision, typed)
    whole = all(isinstance(values.get(key), dict) for key in ("model", "data", "lora"))
    given, heritage = dict(model), Heritage.find(values) if whole and "kind" not in model else None
    if heritage:
        heritage.fill(values, typed)
    elif model.get("family") is not None and not model.get("pretrained"):
        options = FAMILIES.find(str(model["family"]), "model.family").options
        model |= {key: x for key, x in options.items() if f"model.{key}" not in typed}
    pretrained = model.get("pretrained")
    if data.get("tokenizer") in (None, pretrained):
        revision = f"@{model['revision']}" if pretrained and model.get("revision") else ""
        data["tokenizer"] = f"{pretrained or 'bytes'}{revision}"

    values["blanks"] = take_blanks(values, given, typed)
    config = parse(Config, values)
    if config.lora.base == "bf16":
        config = _plain_lora(config, typed)
    for name in config.trackers:
        TRACKERS.check(name, "trackers")
    if isinstance(config.model, ModelConfig) and config.model.pretrained:
        imported = _as_pretrained(config.model, typed)
        imported = heritage.over(imported, given, typed) if heritage else imported
        config = replace(config, model=imported)
    check_combinations(asdict(config))
    return with_rate(config, typed)


def _drop_inherited(precision: dict[str, Any], typed: set[str]) -> None:
    """Where another recipe is named over the default one, drop the keys that were the default's."""
    default = shipped("precision")["fp8"]
    own = default.keys() - {"recipe", "dtype"}
    if precision.get("recipe") != default["recipe"] and own <= precision.keys():
        for key in own:
            if precision[key] == default[key] and f"precision.{key}" not in typed:
                del precision[key]


def _plain_lora(config: Config, typed: set[str]) -> Config:
    """Over a bfloat16 base nothing is in FP8: the GEMMs would round the base again."""
    precision = config.precision
    if precision.get("recipe") == "wide":
        return config
    if any(key.partition(".")[0] == "precision" for key in typed):
        log.warning("lora.base=bf16 is plain LoRA, with wide matmuls, so precision has no effect.")
    wide = "fp32" if precision.get("dtype") == "float32" else "bf16"
    return replace(config, precision=dict(shipped("precision")[wide]))


def _as_pretrained(given: ModelConfig, typed: set[str]) -> ModelConfig:
    """The model that `given.pretrained` names. A setting that contradicts it is refused."""
    assert given.pretrained
    if given.revision and local_path(given.pretrained).exists():
        raise UsageError(
            f"model.revision is for the Hub, and {given.pretrained} is local. Drop it."
        )
    kept = {key: value for key, value in asdict(given).items() if key not in given.identity()}
    kept = {key: value for key, value in kept.items() if value is not None}
    model = replace(pretrained_model(ModelFiles(str(given.source))), **kept)
    untouched = asdict(parse(ModelConfig, shipped("model")["tiny"]))
    theirs = asdict(model)
    for key, value in asdict(given).items():
        chosen = value != untouched[key] or (f"model.{key}" in typed and value is not None)
        if chosen and value != theirs[key]:
            raise UsageError(
                f"model.{key}={value} cannot apply to model.pretrained={given.pretrained}, which "
                f"brings its own, {theirs[key]}. Drop model.{key}."
            )
    return model
