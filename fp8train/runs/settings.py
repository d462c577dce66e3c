"""From a command line to a checked `Config`, with what its names stand for. Needs no JAX."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from fp8train.config.compose import compose, explain_hydra_errors, shipped
from fp8train.config.mesh import MeshShape
from fp8train.config.model import ModelConfig
from fp8train.config.parse import parse
from fp8train.config.schema import Config
from fp8train.errors import UsageError
from fp8train.hub import ModelFiles
from fp8train.models.family import FAMILIES
from fp8train.models.hub_config import pretrained_model
from fp8train.optim.registry import OPTIMIZERS


def load_config(overrides: Sequence[str] = (), config_dir: str | None = None) -> Config:
    """The default config under `overrides`. `config_dir` adds a folder of the user's own YAML."""
    return freeze(compose(overrides, config_dir), overrides)


def freeze(composed: DictConfig, overrides: Sequence[str] = ()) -> Config:
    """Validate what Hydra composed. No `DictConfig` travels further."""
    with explain_hydra_errors():
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    if isinstance(values.get("mesh"), dict):
        values["mesh"] = str(MeshShape.parse(values["mesh"]))
    data, model = values.get("data"), values.get("model")
    pretrained = model.get("pretrained") if isinstance(model, dict) else None
    if isinstance(data, dict) and data.get("tokenizer") is None:
        data["tokenizer"] = pretrained or "bytes"
    config = parse(Config, values)
    OPTIMIZERS.check(config.optimizer.name, "optimizer.name")
    if family := getattr(config.model, "family", None):
        FAMILIES.check(family, "model.family")
    if isinstance(config.model, ModelConfig) and config.model.pretrained:
        typed = {override.lstrip("+").partition("=")[0] for override in overrides}
        return replace(config, model=_as_pretrained(config.model, typed))
    return config


def _as_pretrained(given: ModelConfig, typed: set[str]) -> ModelConfig:
    """The model that `given.pretrained` names. A setting that contradicts it is refused."""
    assert given.pretrained
    model = replace(pretrained_model(ModelFiles(given.pretrained)), remat=given.remat)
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
