"""What a run takes from `init_from` or `branch_from` where its own command is silent. No JAX."""

import contextlib
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fp8train.config.given import Given
from fp8train.config.keys import ADJUSTABLE, marked
from fp8train.config.model import ModelConfig
from fp8train.config.parse import parse
from fp8train.data.tokenizer_files import TEMPLATE
from fp8train.errors import Failure
from fp8train.files import read_object
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.checkpoint.store import list_checkpoints, locate
from fp8train.runs.folder import TEXT_FILES, stored_config
from fp8train.runs.scores import INPUTS

Section = dict[str, Any]


class Heritage:
    """The model, the tokenizer and the chat template that a checkpoint's run hands on."""

    def __init__(self, checkpoint: Path, model: Section, given: Given, *, resumes: bool) -> None:
        """`model` is the command's section. A run that `resumes` inherits from itself."""
        run, self.identity = checkpoint.parents[1], read_manifest(checkpoint).identity
        stored, self._given = stored_config(run), given
        theirs = stored.get("model", {}) | self.identity["model"]
        self.model = parse(ModelConfig, theirs | {"pretrained": None, "revision": None}, "model")
        self.seq_len: int = self.identity.get("seq_len", 0)
        if not resumes and 0 < self.model.longest < self.seq_len:  # as its export says
            self.model = replace(self.model, context=self.seq_len)
        # Naming a preset sets its sizes, and not its RoPE.
        sizes = {key for key, x in model.items() if x} - marked(ModelConfig, ADJUSTABLE).keys()
        self._spoken = {key for key in model if f"model.{key}" in given}
        self._spoken |= sizes if "model" in given else set()

        # The parent's own copies outlast the files that it was given.
        copies = {"tokenizer": run / TEXT_FILES, "chat_template": run / TEXT_FILES / TEMPLATE}
        self._data = {key: stored.get("data", {}).get(key) for key in copies}
        for key, copy in copies.items():
            name = self._data[key] or ""
            lasts = name in ("bytes", "default") or (resumes and os.access(name, os.R_OK))
            if not lasts and copy.exists() and (name or key == "tokenizer"):
                self._data[key] = str(copy)
        if self.identity["data"].get("tokenizer") == "bytes":
            self._data["tokenizer"] = "bytes"

    @classmethod
    def find(cls, values: Section, given: Given) -> "Heritage | None":
        """Read the parent that `values` name, or the run's own checkpoint once it has one."""
        parent, model = values.get("branch_from") or values.get("init_from"), values["model"]
        run = Path(os.path.expanduser(str(values["run_dir"] or "")))  # noqa: PTH111
        if "kind" in model:
            return None
        with contextlib.suppress(Failure, OSError):  # The run's start says what is wrong.
            own = list_checkpoints(run) if values["run_dir"] else {}
            if own and (parent or read_object(run / INPUTS).get("parent")):
                for checkpoint in reversed(own.values()):
                    with contextlib.suppress(Failure):
                        return cls(checkpoint.absolute(), model, given, resumes=True)
            elif parent:
                return cls(locate("", str(parent), list_checkpoints), model, given, resumes=False)
        return None

    def fill(self, model: Section, data: Section) -> None:
        """Put it into the command's sections, wherever the user has not spoken."""
        if "model.pretrained" not in self._given.own:  # A shipped experiment only suggests one.
            model["pretrained"] = None
        if not model["pretrained"]:
            model |= {key: x for key, x in asdict(self.model).items() if key not in self._spoken}
        for key, inherited in self._data.items():
            if data.get(key) is None and f"data.{key}" not in self._given:
                data[key] = inherited

    def over(self, model: ModelConfig) -> ModelConfig:
        """Apply what the parent has changed to a pretrained model that the command names."""
        theirs = self.model
        if any(getattr(theirs, x) != getattr(model, x) for x in ("family", "layers", "experts")):
            return model  # It is another, and the run's start refuses it.
        keys = {*marked(ModelConfig, ADJUSTABLE), "vocab_size"} - self._spoken
        return replace(model, **{key: getattr(theirs, key) for key in keys})
