"""Extends the context of trained weights, or refuses rows that are longer than it. Needs no JAX."""

import contextlib
import math
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

from fp8train.config.model import ModelConfig
from fp8train.config.parse import parse
from fp8train.config.rope import RopeScaling
from fp8train.config.schema import Config
from fp8train.errors import UsageError, warn
from fp8train.files import read_steps
from fp8train.models.family import FAMILIES
from fp8train.models.hub_config import to_config_json
from fp8train.models.two_ropes import TwoRopes
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.checkpoint.store import list_checkpoints
from fp8train.runs.folder import stored_config
from fp8train.tracking.trackers.jsonl import METRICS

ROPE_KEYS = ("rope_theta", "rope_scaling", "local_rope_theta", "context")
"""The keys of `model` that the command may set for a pretrained model."""

_BY_FACTOR = ("llama3", "linear", "yarn", "proportional")  # A larger factor stretches these more.


def extended(model: ModelConfig, first: ModelConfig, spoken: Collection[str]) -> ModelConfig:
    """Complete `model`, which is the trained model `first` under the `spoken` keys of a command."""
    if all(getattr(model, key) == getattr(first, key) for key in spoken if key != "context"):
        return model
    if "local_rope_theta" not in spoken and _keeps_local_rope(first):
        model = replace(model, local_rope_theta=model.local_rope_theta or first.rope_theta)
    if "context" not in spoken and first.context and model.rope_scaling != first.rope_scaling:
        model = replace(model, context=_stretched(first, model.rope_scaling))
    if first.family and _exports(first) and not _exports(model):
        kinds = FAMILIES.find(first.family, "model.family").implemented["rope_type"][1:]
        way = first.longest and _longer_scaling(first, 2 * first.longest)
        fix = f"Raise model.rope_theta, or scale by the kind {' or '.join(kinds)}."
        raise UsageError(
            f"transformers has no {first.family} with this RoPE, so the run could not be exported. "
            + (f"This would double its context: {way}" if way else fix)
        )
    return model


def within_context(
    config: Config, first: ModelConfig, spoken: Collection[str], trained_at: int
) -> Config:
    """Keep the rows within the model's context: cut a default `seq_len`, and refuse a given one.

    `trained_at` is any parent's `seq_len`. A raised `rope_theta` serves any length.
    """
    model = config.model
    assert isinstance(model, ModelConfig)
    if not model.longest or config.seq_len <= (limit := max(model.longest, trained_at)):
        return config
    if "seq_len" in config.blanks:
        return replace(config, seq_len=limit)
    if (model.rope_theta > first.rope_theta and "context" not in spoken) or _has_begun(config):
        return config
    length = config.seq_len
    ways = {
        "stay within it": f"seq_len={limit}",
        "stretch RoPE": _longer_scaling(model, length),
        "raise RoPE's base": f"model.rope_theta={_larger_theta(model, length):.0f}",
        "keep RoPE as it is": f"model.context={length}",
    }
    if "context" in spoken:  # It is the user's own limit.
        ways = {"stay within it": f"seq_len={limit}", "lengthen it": f"model.context={length}"}
    raise UsageError(
        f"seq_len={length} is past the model's context of {limit:,} tokens. Pass one of these:"
        + "".join(f"\n  to {what + ':':<20}{way}" for what, way in ways.items() if way)
    )


def note_longer_rows(config: Config, parent: Path) -> None:
    """Give a notice if rows outgrow those of a parent checkpoint that declares no context."""
    identity, model = read_manifest(parent).identity, config.model
    if not isinstance(model, ModelConfig) or model.longest:
        return
    before, theirs = identity["seq_len"], parse(ModelConfig, identity["model"], "model")
    if config.seq_len > before and model.ropes == theirs.ropes:
        warn(
            f"the parent trained on rows of {before:,} tokens, and this run's have "
            f"{config.seq_len:,}, so its context grows. Consider a larger model.rope_theta, or a "
            "model.rope_scaling.",
            once=True,
        )


def _keeps_local_rope(model: ModelConfig) -> bool:
    """Whether its sliding layers have an unscaled RoPE that its family can keep apart."""
    family = model.family and FAMILIES.find(model.family, "model.family")
    mixed = any(model.slides) and not all(model.slides)
    return isinstance(family, TwoRopes) and mixed and not model.rope_scaling


def _stretched(model: ModelConfig, scaling: RopeScaling | None) -> int:
    """Return the context that the model has under `scaling`, in place of its own."""
    own, plain = model.rope_scaling, float(model.longest)
    if own and scaling and replace(own, factor=scaling.factor) == scaling:
        return max(round(model.longest * scaling.factor / own.factor), 1)
    if own:
        plain = own.original_context or plain / own.factor
    return max(round((scaling.original_context or plain) * scaling.factor if scaling else plain), 1)


def _longer_scaling(model: ModelConfig, length: int) -> str:
    """Spell the override that stretches the context to `length`. Empty if the family has none."""
    own, times = model.rope_scaling, math.ceil(length / max(model.longest, 1))
    if own and own.kind not in _BY_FACTOR:
        return ""
    yarn = RopeScaling(times, original_context=model.longest, kind="yarn")
    scaling = replace(own, factor=own.factor * times) if own else yarn
    if model.family and not _exports(replace(model, rope_scaling=scaling)):
        return ""
    given = {"kind": scaling.kind} | {k: x for k, x in asdict(scaling).items() if x is not None}
    entries = (f"{key}:{str(x).lower().removesuffix('.0')}" for key, x in given.items())
    return f"'model.rope_scaling={{{','.join(entries)}}}'"


def _larger_theta(model: ModelConfig, length: int) -> float:
    """Return a base under which the slowest pair turns as far in `length` tokens as it did."""
    dims = max(model.rope_dims or model.head_dim or 0, 4)
    return float(f"{model.rope_theta * (length / model.longest) ** (dims / (dims - 2)) * 1.05:.2g}")


def _exports(model: ModelConfig) -> bool:
    with contextlib.suppress(UsageError):
        return bool(to_config_json(replace(model, context=model.longest or 1)))
    return False


def _has_begun(config: Config) -> bool:
    """Whether the run has taken steps at this length, as an earlier release let it unasked."""
    run = config.run_path
    if not run or stored_config(run).get("seq_len") != config.seq_len:
        return False
    return bool(list_checkpoints(run)) or any(read_steps(run / METRICS))
