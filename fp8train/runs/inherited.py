"""What a run takes from `init_from` or `branch_from` where its own command is silent. No JAX."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fp8train.config.compose import shipped
from fp8train.config.lora import SITES
from fp8train.config.model import ADJUSTABLE, ModelConfig
from fp8train.config.parse import parse
from fp8train.errors import Failure
from fp8train.files import read_object
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.checkpoint.store import list_checkpoints, locate
from fp8train.runs.folder import TEXT_FILES, read_config
from fp8train.runs.scores import INPUTS

Values = dict[str, Any]


@dataclass(frozen=True)
class Heritage:
    """The sections that a checkpoint's run hands on."""

    model: Values
    data: Values  # its tokenizer and its chat template
    lora: Values

    @classmethod
    def find(cls, values: Values) -> "Heritage | None":
        """That of the parent which `values` name. Once a run has a checkpoint, it has its own."""
        parent = values.get("branch_from") or values.get("init_from")
        run = Path(os.path.expanduser(str(values.get("run_dir") or "")))  # noqa: PTH111
        with contextlib.suppress(Failure, OSError):  # The run's start says what is wrong.
            own = list_checkpoints(run) if values.get("run_dir") else {}
            if own and (parent or read_object(run / INPUTS).get("parent")):
                for checkpoint in reversed(own.values()):
                    with contextlib.suppress(Failure):
                        return cls._of(checkpoint.absolute(), resumes=True)
            elif parent:
                return cls._of(locate("", str(parent), list_checkpoints), resumes=False)
        return None

    @classmethod
    def _of(cls, checkpoint: Path, *, resumes: bool) -> "Heritage | None":
        run, identity = checkpoint.parents[1], read_manifest(checkpoint).identity
        if "kind" in identity["model"]:
            return None
        stored: Values = {"model": {}, "data": {}}
        with contextlib.suppress(Failure):
            stored = read_config(run)
        model = asdict(parse(ModelConfig, stored["model"] | identity["model"], "model"))
        # The parent's own copies outlast the files that it was given.
        data = {key: stored["data"].get(key) for key in ("tokenizer", "chat_template")}
        text = run / TEXT_FILES
        copies = {"tokenizer": text, "chat_template": text / "chat_template.jinja"}
        for key, copy in copies.items():
            name = data[key] or ""
            lasts = name in ("bytes", "default") or (resumes and os.access(name, os.R_OK))
            if not lasts and copy.exists() and (name or key == "tokenizer"):
                data[key] = str(copy)
        if identity["data"].get("tokenizer") == "bytes":
            data["tokenizer"] = "bytes"
        return cls(model | {"pretrained": None, "revision": None}, data, identity.get("lora", {}))

    def fill(self, values: Values, typed: Collection[str]) -> None:
        """Put it into a composed config, wherever the command has not spoken."""
        model, data, lora = values["model"], values["data"], values["lora"]
        offered = {x.get("model", {}).get("pretrained") for x in shipped("experiment").values()}
        if "model.pretrained" not in typed and model.get("pretrained") in offered:
            model["pretrained"] = None
        if not model.get("pretrained"):
            spoken = _spoken(model, typed)
            model |= {key: x for key, x in self.model.items() if key not in spoken}
        for key, inherited in self.data.items():
            if data.get(key) is None and f"data.{key}" not in typed:
                data[key] = inherited
        if self.lora and (lora["rank"] or (values["branch_from"] and "lora.rank" not in typed)):
            theirs = {key: self.lora[key] for key in ("rank", "alpha", "sites")}
            usual = {"alpha": 2.0 * theirs["rank"], "sites": list(SITES)}
            lora |= {k: x for k, x in theirs.items() if lora[k] is None and x != usual.get(k)}

    def over(self, model: ModelConfig, given: Values, typed: Collection[str]) -> ModelConfig:
        """A pretrained model that the command names, with what the parent has changed in it."""
        theirs, spoken = parse(ModelConfig, self.model, "model"), _spoken(given, typed)
        if (theirs.family, theirs.layers, theirs.experts) != (
            model.family,
            model.layers,
            model.experts,
        ):
            return model  # It is another, and the run's start refuses it.
        keys = (key for key in (*ADJUSTABLE, "vocab_size") if key not in spoken)
        return replace(model, **{key: getattr(theirs, key) for key in keys})


def _spoken(model: Values, typed: Collection[str]) -> set[str]:
    """The `model` keys that a command has set. Naming a preset sets its sizes, and not its RoPE."""
    presets = shipped("model")
    default = presets["tiny"]
    nearest = max(
        (default | preset for preset in [default, *presets.values()]),
        key=lambda preset: sum(preset.get(key) == x for key, x in model.items()),
    )
    spoken = {key.split(".")[1] for key in typed if key.startswith("model.")}
    for key, value in model.items():
        if key in ADJUSTABLE:
            spoken |= {key} if value != nearest.get(key) else set()
        elif value != default.get(key) or ("model" in typed and value):
            spoken.add(key)
    return spoken
