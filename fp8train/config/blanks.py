"""The keys that a command leaves open, and the learning rate that follows from the model."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from fp8train.config.changes import flatten
from fp8train.config.limits import Microbatches
from fp8train.config.model import ModelConfig
from fp8train.config.parse import convert
from fp8train.config.schema import Config

AUTO = "auto"
"""A value that asks for one to be worked out. Among the blanks, it says that a size is."""

USUAL_BATCH, USUAL_LENGTH = 8, 512  # what `auto` starts from
# These give way to a size that is `auto`, if they still have these values.
_FOLLOWING = {"accumulate": 1, "model.remat": "none", "data.fill": None, "eval.every": None}
_DEFAULT_LENGTH, _DEFAULT_RATE = 128, 3e-3
# Each rate holds up to that width, and then falls in proportion.
_RATES = {"lora": (1e-3, 576), "finetune": (1e-4, 576), "scratch": (_DEFAULT_RATE, 512)}
_TOY_WIDTH = 256


def take_blanks(values: dict[str, Any], model: dict[str, Any], typed: Collection[str]) -> list[str]:
    """The keys that the command leaves open. In `values`, each that is `auto` gets a stand-in."""
    flat = flatten(values | {"model": model})
    blanks = [key for key in ("seq_len", "batch_size") if flat.get(key) == AUTO]
    silent: dict[str, Any] = {"guard.action": AUTO, "model.balance_loss": None}
    silent |= {"lora.tokens": None} if flat.get("lora.rank") else {}
    if blanks:
        step = convert(Microbatches, values.get("accumulate", 1), "accumulate")
        stand_ins = {"seq_len": USUAL_LENGTH, "batch_size": max(USUAL_BATCH // step, 1) * step}
        values |= {key: stand_ins[key] for key in blanks}
        blanks, silent = [AUTO, *blanks], silent | _FOLLOWING
    elif flat.get("seq_len") == _DEFAULT_LENGTH and not {"experiment", "seq_len"} & set(typed):
        silent |= {"seq_len": _DEFAULT_LENGTH, "accumulate": 1}  # It grows for a conversation.
    if flat.get("optimizer.lr") == AUTO:
        values["optimizer"]["lr"] = 1.0
        blanks.append("optimizer.lr")
    return blanks + [k for k, x in silent.items() if k in flat and flat[k] == x and k not in typed]


def with_rate(config: Config, typed: Collection[str]) -> Config:
    """The config with a rate for its model, if it is `auto`; or is the default, and too high."""
    model, auto = config.model, "optimizer.lr" in config.blanks
    silent = not {"experiment", "optimizer", "optimizer.name", "optimizer.lr"} & set(typed)
    too_high = silent and config.optimizer.lr == _DEFAULT_RATE and model.width >= _TOY_WIDTH
    if not (auto or (too_high and isinstance(model, ModelConfig))):
        return config
    tunes = getattr(model, "pretrained", None) or (
        config.init_from and (auto or getattr(model, "family", None))
    )
    rate, width = _RATES["lora" if config.lora.rank else "finetune" if tunes else "scratch"]
    rate = float(f"{rate * min(width / model.width, 1):.2g}")
    if not auto and rate == _DEFAULT_RATE:
        return config
    blanks = tuple(dict.fromkeys([*config.blanks, "optimizer.lr"]))
    return replace(config.having({"optimizer.lr": rate}), blanks=blanks)
