"""What a run starts from: another run's checkpoint, a pretrained model, or the seed."""

import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp8train.config.changes import changes
from fp8train.config.model import REINTERPRETING, ModelConfig
from fp8train.config.schema import Config
from fp8train.config.stored import identity_today
from fp8train.data.dataset import Dataset
from fp8train.errors import UsageError
from fp8train.files import read_object
from fp8train.hub import ModelFiles
from fp8train.models.huggingface import Safetensors
from fp8train.models.lora import merged
from fp8train.models.stored import Arrays, Read, reader, stack
from fp8train.models.token_rows import ROWS
from fp8train.models.transformer import stored_parts
from fp8train.runs.base import Base, lora_of, with_adapters
from fp8train.runs.branch import branched, refuse_writing_in_parent
from fp8train.runs.checkpoint.assembly import Assembly
from fp8train.runs.checkpoint.items import Items
from fp8train.runs.checkpoint.manifest import (
    Damaged,
    Manifest,
    Progress,
    optimizer_tag,
    read_manifest,
    read_progress,
)
from fp8train.runs.checkpoint.restore import load, load_weights
from fp8train.runs.checkpoint.store import KEEP, Step, list_checkpoints, locate, split_step
from fp8train.runs.checkpoint.weights import read_arrays
from fp8train.runs.state import StateSpec, TrainState

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """The setting that gives a run its first weights."""

    key: str
    text: str

    @property
    def place(self) -> tuple[str, Path, Step]:
        """What it points to, however the path is spelt."""
        path, step = split_step(self.text)
        return self.key, path.resolve(), step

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
        refuse_writing_in_parent(config.branch_from, config.run_dir)
    if not (config.run_dir and list_checkpoints(Path(config.run_dir).expanduser())):
        _pretrained(config)
        if parent := _parent(config):
            locate(*parent, list_checkpoints)


class Beginning:
    """The start of a run that has no checkpoint of its own. Only `state` reads the arrays."""

    def __init__(self, config: Config, data: Dataset) -> None:
        self._config, self._parent = config, _parent(config)
        self.progress = Progress(0, data.start())
        self.checkpoint = self._parent and locate(*self._parent)
        self.manifest: Manifest | None = None  # of that checkpoint, which its run may prune
        if not (self._parent and self.checkpoint):
            return
        with self._blaming_the_parent():
            self.manifest = theirs = read_manifest(self.checkpoint)
            ours = manifest_of(config, data)
            differences = changes(_meaning(theirs), _meaning(ours))
            if config.branch_from or (theirs.base and config.lora.rank):  # The adapters go on.
                # Under `init_from`, more tokens' rows may train.
                kept = config.branch_from and config.lora.tokens is not None
                own: dict[str, Any] = {} if kept else {"tokens": []}
                differences += changes(
                    *({"lora": x.identity.get("lora", {}) | own} for x in (theirs, ours))
                )
            if differences:
                raise UsageError(
                    f"{self._parent} holds another model. Its values are on the left. Drop yours, "
                    "to inherit them:\n  " + "\n  ".join(differences)
                )
            before, now = (identity_today(x.identity)["model"] for x in (theirs, ours))
            if differences := changes({"model": before}, {"model": now}):
                notice = f"the model differs from its parent's: {'; '.join(differences)}"
                log.warning(notice, extra={"once": True})
            if config.branch_from:
                self.progress = branched(read_progress(self.checkpoint), theirs, ours)

    def base(self) -> Base | None:
        """What a LoRA run freezes. A parent that has adapters hands its own base on."""
        if not self._config.lora.rank:
            return None
        if self.manifest and self.manifest.base:
            return Base.again(self._config, self.manifest.base)
        if self.checkpoint and not _lasts(self.checkpoint):
            _keep(self.checkpoint)
        if not (self.checkpoint or getattr(self._config.model, "pretrained", None)):
            notice = "with no model.pretrained or init_from, the frozen base is random weights."
            log.warning(notice, extra={"once": True})
        return Base.new(self._config, self.checkpoint)

    def state(self, spec: StateSpec) -> TrainState | None:
        """Load the first state, but for any base. None if it comes from the seed."""
        adapted, inherited = bool(self._config.lora.rank), self.manifest and self.manifest.base
        with self._blaming_the_parent():
            if self.checkpoint and self._config.branch_from:
                return load(self.checkpoint, spec)[0]
            if adapted and inherited and self.inherited_tokens != (self._config.lora.tokens or ()):
                return _imported(reader(self._with_more_rows(spec)), spec)
            if self.checkpoint and adapted == bool(inherited):
                return load_weights(self.checkpoint, spec)
            if inherited:
                return _imported(self._merged(spec), spec)
        files = None if adapted else self._files
        return _imported(files, spec) if files else None

    @property
    def inherited_tokens(self) -> tuple[int, ...]:
        """Those whose rows the parent's adapters hold."""
        lora = self.manifest and lora_of(self.manifest)
        return (lora and lora.tokens) or ()

    def record(self) -> dict[str, Any]:
        """What the run's inputs hold of its first weights."""
        found: dict[str, Any] = {"origin": _digest(self._config, self.manifest, self._files)}
        if self._files and not self._config.lora.rank:  # A base has its own checksums.
            found["whole_origin"] = _digest(self._config, None, self._files, whole=True)
        if self.checkpoint:
            found["parent"] = {
                "run": str(self.checkpoint.parents[1]),
                "step": int(self.checkpoint.name),
            }
        return found

    @functools.cached_property
    def _files(self) -> Safetensors | None:
        """Opened once, so that a name on the Hub stays at one commit."""
        return _pretrained(self._config)

    def _adapters(self, spec: StateSpec) -> Arrays:
        assert self.checkpoint and self.manifest
        wanted = {"weights": self.manifest.arrays["weights"]}
        return read_arrays(self.checkpoint, self.manifest, wanted, {}, spec.layout)["weights"]

    def _with_more_rows(self, spec: StateSpec) -> Arrays:
        """The parent's adapters, with zeros for the rows that it did not train."""
        adapters, tokens = self._adapters(spec), self._config.lora.tokens or ()
        for name in spec.skeleton.parts.keys() & set(ROWS.values()):
            rows = np.zeros(spec.skeleton.parts[name].shape, np.float32)
            rows[np.isin(tokens, self.inherited_tokens)] = adapters.get(name, 0)
            adapters[name] = rows  # type: ignore[assignment]
        return adapters

    def _merged(self, spec: StateSpec) -> Read:
        """The parent's base, with its adapters added in."""
        lora = self.manifest and lora_of(self.manifest)
        assert self.manifest and self.manifest.base and lora
        base = Base.again(self._config, self.manifest.base).reader(spec.layout, in_order=True)
        return merged(with_adapters(base, self._adapters(spec)), lora)

    @contextlib.contextmanager
    def _blaming_the_parent(self) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            assert self._parent and self.checkpoint
            what = f"is damaged: {error}" if self.checkpoint.exists() else "has just been pruned"
            raise UsageError(
                f"{self.checkpoint} {what}. Choose another step with {self._parent.key}=RUN@STEP."
            ) from error


def fingerprint(config: Config, *, whole: bool = False) -> str:
    """A digest of the first weights that `config` names now, wherever they lie.

    Of a pretrained model it reads only the last layer, unless it is to read the `whole`.
    """
    parent = _parent(config)
    manifest = read_manifest(locate(*parent, list_checkpoints)) if parent else None
    return _digest(config, manifest, _pretrained(config), whole=whole)


def _digest(
    config: Config, manifest: Manifest | None, files: Read | None, *, whole: bool = False
) -> str:
    digest = hashlib.sha256()
    if manifest and (parent := _parent(config)):
        digest.update(json.dumps([parent.key, manifest.arrays["weights"]], sort_keys=True).encode())
    elif files:
        assert isinstance(config.model, ModelConfig)
        for part in stored_parts(config.model).values():
            layers: Any = range(*part.layers) if part.layers else [None] * whole
            for layer in layers if whole else layers[-1:]:
                digest.update(files(part.name, layer).tobytes())
    return digest.hexdigest()[:16]


def manifest_of(config: Config, data: Dataset, base: Base | None = None) -> Manifest:
    """The manifest of this run's checkpoints, but for their arrays."""
    identity = {"model": config.model.identity()} | config.lora.identity() | data.identity()
    record = base.record | {"held": config.lora.base} if base else None
    tag = optimizer_tag(config.optimizer.name)
    return Manifest(identity, dict(config.precision), {}, optimizer=tag, base=record)


def _meaning(manifest: Manifest) -> dict[str, Any]:
    """What gives weights their meaning. RoPE may change, as it does for longer contexts."""
    identity = identity_today(manifest.identity)
    model = {key: v for key, v in identity["model"].items() if key not in REINTERPRETING}
    return {"model": model, "data.tokenizer": identity["data"].get("tokenizer")}


def _lasts(checkpoint: Path) -> bool:
    """Whether no pruning will take it: it is marked, or the end of a finished run."""
    summary = read_object(checkpoint.parents[1] / "summary.json")
    ends = (summary.get("status"), summary.get("step")) == ("finished", int(checkpoint.name))
    return ends or (checkpoint / KEEP).exists()


def _keep(checkpoint: Path) -> None:
    """Mark a checkpoint that adapters will always need, so that its run does not prune it."""
    try:
        (checkpoint / KEEP).touch()
    except OSError as error:
        log.warning(
            f"the adapters will always need {checkpoint}, which could not be marked as kept "
            f"({error.strerror}). If its run goes on, put an empty file named {KEEP} in it.",
            extra={"once": True},
        )


def _parent(config: Config) -> Origin | None:
    return origin_of({"branch_from": config.branch_from, "init_from": config.init_from})


def _pretrained(config: Config) -> Safetensors | None:
    model = config.model
    if isinstance(model, ModelConfig) and model.pretrained and not _parent(config):
        return Safetensors(ModelFiles(str(model.source)), model)
    return None


def _imported(files: Read, spec: StateSpec) -> TrainState:
    def read(shapes: Items) -> Items:
        parts = (spec.skeleton.parts[name] for name in shapes["weights"])
        return {"weights": stack(files, parts, spec.layout)}

    return Assembly(spec)(read, ["weights"])
