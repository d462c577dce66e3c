"""What a run starts from: another run's checkpoint, a pretrained model, or the seed."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp8train.config.changes import changes
from fp8train.config.keys import ADJUSTABLE, marked, without
from fp8train.config.model import ModelConfig
from fp8train.config.schema import Config
from fp8train.config.stored import identity_today
from fp8train.data.dataset import Dataset
from fp8train.errors import UsageError, warn
from fp8train.hub import ModelFiles
from fp8train.models.carried import Carried
from fp8train.models.huggingface import Safetensors
from fp8train.models.stored import Read, stack
from fp8train.models.transformer import stored_parts
from fp8train.parallel.layout import Layout
from fp8train.runs.base import Base
from fp8train.runs.branch import branched, refuse_writing_in_parent
from fp8train.runs.checkpoint.assembly import Assembly
from fp8train.runs.checkpoint.items import Items
from fp8train.runs.checkpoint.manifest import (
    COMPACT_VERSION,
    FORMAT_VERSION,
    Damaged,
    Manifest,
    Progress,
    optimizer_tag,
    read_manifest,
    read_progress,
)
from fp8train.runs.checkpoint.restore import load, load_weights
from fp8train.runs.checkpoint.store import Listing, list_checkpoints, locate
from fp8train.runs.folder import CARRIED
from fp8train.runs.state import StateSpec, TrainState
from fp8train.stores.urls import run_name


class Origin(NamedTuple):
    """The setting that gives a run its first weights."""

    key: str
    text: str

    def __str__(self) -> str:
        return f"{self.key}={self.text}"


def origin_of(settings: dict[str, Any]) -> Origin | None:
    """The origin that a config's values give. None stands for the seed."""
    given = {key: settings.get(key) for key in ("branch_from", "init_from")}
    model = settings.get("model", {})
    given["model.pretrained"] = "@".join(filter(None, map(model.get, ("pretrained", "revision"))))
    return next((Origin(key, str(text)) for key, text in given.items() if text), None)


def check_origin(config: Config) -> None:
    """Refuse a missing parent, or a pretrained model's broken files, before any tokenizing."""
    if config.branch_from:
        refuse_writing_in_parent(config.branch_from, config.run_dir, config.checkpoint.mirror)
    if not (config.run_path and list_checkpoints(config.run_path)):
        FirstWeights(config)


class FirstWeights:
    """Finds the weights that a config names: its parent's checkpoint, or a pretrained model.

    With neither, they come from the seed. They are found once, so that a name on the Hub stays at
    one commit, and a parent at one step.
    """

    def __init__(self, config: Config, listing: Listing = list_checkpoints) -> None:
        self._model = model = config.model
        self.parent = origin_of({"branch_from": config.branch_from, "init_from": config.init_from})
        self.checkpoint: Path | None = None
        self.manifest: Manifest | None = None
        self.files: Safetensors | None = None
        self._digests: dict[tuple[str, int | None], bytes] = {}  # of the tensors read so far
        if self.parent:
            self.checkpoint = locate(*self.parent, listing)
            with self.blaming_the_parent():
                self.manifest = read_manifest(self.checkpoint)
        elif isinstance(model, ModelConfig) and model.pretrained:
            self.files = Safetensors(ModelFiles(str(model.source)), model)

    def read(self, name: str, layer: int | None) -> np.ndarray:
        """Read a tensor of the pretrained model. Its digest is kept, to spare a second reading."""
        assert self.files
        tensor = self.files(name, layer)
        self._digests[name, layer] = hashlib.sha256(tensor.tobytes()).digest()
        return tensor

    def fingerprint(self, *, whole: bool) -> str:
        """Digest the weights: of a pretrained model, the `whole` or only its last layer."""
        digest = hashlib.sha256()
        if self.parent and self.manifest:
            named = [self.parent.key, self.manifest.arrays["weights"]]
            digest.update(json.dumps(named, sort_keys=True).encode())
        elif self.files and isinstance(self._model, ModelConfig):
            for name, part in stored_parts(self._model).items():
                if whole:
                    for layer in part.indices:
                        if (name, layer) not in self._digests:
                            self.read(name, layer)
                        digest.update(self._digests[name, layer])
                elif part.layers:
                    digest.update(self.files(name, part.layers[0] - 1).tobytes())
        return digest.hexdigest()[:16]

    @contextlib.contextmanager
    def blaming_the_parent(self) -> Iterator[None]:
        """Turn a fault in the parent's checkpoint into a message that names another way."""
        try:
            yield
        except Damaged as error:
            assert self.parent and self.checkpoint
            what = f"is damaged: {error}" if self.checkpoint.exists() else "has just been pruned"
            raise UsageError(
                f"{run_name(self.checkpoint)} {what}. Choose another step with "
                f"{self.parent.key}=RUN@STEP."
            ) from error


def fingerprint(config: Config, *, whole: bool = False) -> str:
    """Digest the first weights that `config` names now, wherever they lie."""
    return FirstWeights(config).fingerprint(whole=whole)


class Beginning:
    """The start of a run that has no checkpoint of its own. Only `state` reads the arrays."""

    def __init__(self, config: Config, data: Dataset, first: FirstWeights | None = None) -> None:
        self._config, self._data, self._first = config, data, first or FirstWeights(config)
        self.checkpoint, self.progress = self._first.checkpoint, Progress(0, data.start())
        if not (self.checkpoint and (theirs := self._first.manifest)):
            return
        ours = manifest_of(config, data)
        if differences := changes(self._meaning(theirs), self._meaning(ours)):
            raise UsageError(
                f"{self._first.parent} holds another model. Its values are on the left. Drop "
                "yours, to inherit them:\n  " + "\n  ".join(differences)
            )
        before, now = ({"model": identity_today(x.identity)["model"]} for x in (theirs, ours))
        if differences := changes(before, now):
            notice = f"the model differs from its parent's: {'; '.join(differences)}"
            warn(notice, once=True)
        if config.branch_from:
            with self._first.blaming_the_parent():
                self.progress = branched(read_progress(self.checkpoint), theirs, ours)

    def settings(self, layout: Layout) -> dict[str, Any]:
        """Work out the settings that follow from the first weights, under dotted keys."""
        return {}

    def base(self) -> Base | None:
        """The run's frozen weights, if it has any."""
        return None

    def state(self, spec: StateSpec) -> TrainState | None:
        """Load the first state, but for any base. None if it comes from the seed."""
        with self._first.blaming_the_parent():
            if self.checkpoint and self._config.branch_from:
                return load(self.checkpoint, spec)[0]
            return self._state_around_weights(spec)

    def keep_carried(self, run: Path) -> None:
        """Copy into the run what its export will take over. A LoRA run's base has that already."""
        for stale in (run / CARRIED, scratch := run / f".{CARRIED}.partial"):
            shutil.rmtree(stale, ignore_errors=True)
        if not self._config.lora.rank and (carried := self._carried()):
            carried.keep(scratch)
            scratch.rename(run / CARRIED)

    def _carried(self) -> Carried | None:
        model = self._config.model
        if self.checkpoint and isinstance(model, ModelConfig):
            return Carried.kept_in(self.checkpoint.parents[1] / CARRIED, model)
        return self._first.files.carried if self._first.files else None

    def record(self) -> dict[str, Any]:
        """What the run's inputs.json holds of its first weights."""
        whole = bool(self._first.files and not self.base())  # A base has its own checksums.
        found: dict[str, Any] = {
            "tensors" if whole else "origin": self._first.fingerprint(whole=whole)
        }
        if path := self.checkpoint:
            found["parent"] = {"run": run_name(path.parents[1]), "step": int(path.name)}
        return found

    def _state_around_weights(self, spec: StateSpec) -> TrainState | None:
        if self.checkpoint:
            return load_weights(self.checkpoint, spec)
        return imported(self._first.read, spec) if self._first.files else None

    def _meaning(self, manifest: Manifest) -> dict[str, Any]:
        """The settings that give weights their meaning, in which a run must match its parent."""
        identity = identity_today(manifest.identity)
        model = without(identity["model"], marked(ModelConfig, ADJUSTABLE))
        return {"model": model, "data.tokenizer": identity["data"].get("tokenizer")}


def manifest_of(config: Config, data: Dataset, base: Base | None = None) -> Manifest:
    """The manifest of this run's checkpoints, but for their arrays."""
    identity, tag = config.identity() | data.identity(), optimizer_tag(config.optimizer.name)
    record = base.record if base else None
    version = COMPACT_VERSION if config.optimizer.compact else FORMAT_VERSION
    return Manifest(identity, dict(config.precision), {}, version, optimizer=tag, base=record)


def imported(weights: Read, spec: StateSpec) -> TrainState:
    """Build a new run's state around these weights."""

    def read(shapes: Items) -> Items:
        parts = (spec.skeleton.parts[name] for name in shapes["weights"])
        return {"weights": stack(weights, parts, spec.layout)}

    return Assembly(spec)(read, ["weights"])
