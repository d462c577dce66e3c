"""A LoRA run's base: where its frozen weights come from, and whether they are still the same."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from fp8train.config.lora import LoraConfig
from fp8train.config.model import ModelConfig
from fp8train.config.parse import parse
from fp8train.config.schema import Config
from fp8train.errors import Failure, UsageError
from fp8train.hub import ModelFiles
from fp8train.models.base import seeded
from fp8train.models.carried import Carried
from fp8train.models.hub_config import pretrained_model
from fp8train.models.huggingface import Safetensors
from fp8train.models.stored import Read
from fp8train.models.transformer import stored_parts
from fp8train.parallel.layout import Layout
from fp8train.runs.checkpoint.checksum import checksum
from fp8train.runs.checkpoint.files import read_arrays
from fp8train.runs.checkpoint.manifest import Damaged, Manifest, read_manifest
from fp8train.runs.checkpoint.store import choose, find_run, list_checkpoints, split_step
from fp8train.runs.folder import CARRIED
from fp8train.runs.mirror.copies import fetch_run
from fp8train.stores.urls import cached_at, check_url, in_store, run_name

_FUSED = 4  # the most stored arrays that make one weight


class BaseChanged(UsageError):
    """The refusal of a base whose weights are not those that were recorded."""


class Base:
    """The frozen weights of `model`, as a manifest's `base` describes them.

    `record` has one of "pretrained", "run" (with "step") and "seed". Once the weights have been
    read it also has each tensor's checksum, to which every later read is held. `key` is the setting
    by which the user can say where they are now.
    """

    def __init__(self, model: Any, record: Mapping[str, Any], key: str = "") -> None:
        assert isinstance(model, ModelConfig)
        self.model, self.record = model, dict(record)
        self._key = key or ("lora.base_path" if "run" in record else "model.pretrained")
        self._checksums = self.record.setdefault("checksums", {})

    @classmethod
    def new(cls, config: Config, checkpoint: Path | None) -> "Base":
        """Return the base of a new run: its parent's checkpoint, a pretrained model or the seed."""
        record: dict[str, Any] = {"seed": config.seed}
        if checkpoint:
            record = {"run": run_name(checkpoint.parents[1]), "step": int(checkpoint.name)}
        elif source := getattr(config.model, "source", None):
            record = {"pretrained": source}
        return cls(config.model, record)

    @classmethod
    def again(cls, config: Config, record: Mapping[str, Any]) -> "Base":
        """Return the base that a checkpoint has recorded, at the place that `config` gives it."""
        if place := config.lora.base_path:
            return cls(config.model, moved(record, place), "lora.base_path")
        place = getattr(config.model, "source", None) if "pretrained" in record else None
        if place and record["pretrained"].startswith(f"{place}@"):  # the Hub's, at that commit
            place = None
        if "run" in record and config.init_from and not _holds_a_base(record):
            named = {**record, "run": run_name(split_step(config.init_from)[0])}
            return cls(config.model, named if _holds_a_base(named) else record)
        return cls(config.model, moved(record, place))

    @classmethod
    def named(cls, name: str) -> "Base":
        """Return the model of a run, a Hugging Face model folder or a Hub name."""
        run, step = find_run("the model", name)
        if not list_checkpoints(run):
            return cls(pretrained_model(ModelFiles(name)), {"pretrained": name, "merged": True})
        checkpoint = choose(run, step)
        if (manifest := read_manifest(checkpoint)).base:
            raise UsageError(f"{name} holds only adapters. Export it, and name the export.")
        model = parse(ModelConfig, manifest.identity["model"], "model")
        return cls(model, {"run": run_name(run), "step": int(checkpoint.name)})

    @property
    def is_local(self) -> bool:
        """Whether it lies in a folder, which another machine may lack."""
        return Path(self.record.get("run") or self.record.get("pretrained") or "").is_absolute()

    def verify(self, layout: Layout) -> None:
        """Read all of it, and so refuse one that is not there, or has changed."""
        read = self.reader(layout, in_order=True)
        for part in stored_parts(self.model).values() if "seed" not in self.record else ():
            for layer in part.indices:
                read(part.name, layer)

    def reader(self, layout: Layout, *, in_order: bool = False) -> Read:
        """Return a `Read` of the wide weights, which refuses any that has changed.

        If they will be read `in_order`, a weight after another, few are held at a time.
        """
        if "seed" in self.record:  # Its last bits may differ from one kind of device to another.
            return seeded(self.model, self.record["seed"], layout)
        opened = functools.cache(lambda: self._open(layout, in_order))  # Adapters alone need none.
        parts = stored_parts(self.model)
        # In float32, so that the file's type does not count.
        summed = layout.jit(
            lambda x: checksum(x.astype(jnp.float32)), "checksums", out_shardings=layout.replicated
        )

        def checked(name: str, layer: int | None) -> jax.Array:
            tensor = parts[name].place(opened(), layer, layout)
            label, found = name if layer is None else f"{name}[{layer}]", int(summed(tensor))
            if self._checksums.setdefault(label, found) != found:
                raise BaseChanged(
                    f"the base has changed: {label} of {self} is not the one over which the "
                    f"adapters were trained. Restore it, or point {self._key} at the original."
                )
            return tensor

        return checked

    def carried(self) -> Carried | None:
        """Return what the base has beside its text model."""
        if "run" in self.record:
            return Carried.kept_in(_run_of(self.record) / CARRIED, self.model)
        return self.files().carried if "pretrained" in self.record else None

    def files(self) -> Safetensors:
        """Open a pretrained base. If it is an adapter, the projections are those under it."""
        with self._needed():
            files = ModelFiles(self.record["pretrained"])
            family = self.model.family or pretrained_model(files).family  # of a run's export
            merged = self.record.get("merged", False)
            read = Safetensors(files, replace(self.model, family=family), merged=merged)
        kinds = {"nested": read.carried and read.carried.nested, "adapter": read.adapter}
        self.record |= {"pretrained": files.lasting_name} | {k: True for k in kinds if kinds[k]}
        return read

    def __str__(self) -> str:
        if "run" in self.record:
            return "{run}@{step}".format(**self.record)
        return self.record.get("pretrained") or f"seed {self.record['seed']}"

    def _open(self, layout: Layout, in_order: bool) -> Read:
        if "run" not in self.record:
            return self.files()
        with self._needed():
            return self._open_run(layout, in_order)

    @contextlib.contextmanager
    def _needed(self) -> Iterator[None]:
        """Where a base that was once read does not open, say how to name its new place."""
        try:
            yield
        except UsageError as error:
            if not self._checksums:
                raise
            raise UsageError(
                f"the adapters need their base, {self}. If it has moved, point {self._key} at "
                f"it. It did not open: {error}"
            ) from error

    def _open_run(self, layout: Layout, in_order: bool) -> Read:
        checkpoint = choose(_run_of(self.record), self.record["step"])
        parts = stored_parts(self.model)

        @functools.lru_cache(_FUSED if in_order else None)
        def whole(name: str) -> jax.Array:
            try:
                manifest = read_manifest(checkpoint)
                if name not in manifest.arrays["weights"]:
                    raise Damaged(f"it has no {name}")
                items = read_arrays(checkpoint, manifest, {"weights": [name]}, parts, layout)
                return items["weights"][name]
            except Damaged as error:
                raise UsageError(f"the base, {self}, is damaged: {error}. Restore it.") from error

        return lambda name, layer: whole(name) if layer is None else whole(name)[layer]


def moved(record: Mapping[str, Any], place: str | None) -> dict[str, Any]:
    """Update `record` for a base that now lies at `place`, if one is given."""
    if not place or "seed" in record:
        return dict(record)
    others = {key: x for key, x in record.items() if key not in ("run", "step", "pretrained")}
    run, step = find_run("the base", place)
    if not list_checkpoints(run):
        return others | {"pretrained": place}
    checkpoint = choose(run, record.get("step") if step is None else step)
    return others | {"run": run_name(run), "step": int(checkpoint.name)}


def _run_of(record: Mapping[str, Any]) -> Path:
    """Return the folder of a base's run. A URL is fetched only if the cache lacks that step."""
    if not in_store(name := record["run"]):
        return Path(name)
    check_url("the base", name)
    if record["step"] not in list_checkpoints(run := cached_at(name)):
        fetch_run(run)
    return run


def _holds_a_base(record: Mapping[str, Any]) -> bool:
    """Return whether the checkpoint that `record` names is there, and has more than adapters."""
    with contextlib.suppress(Failure):
        return read_manifest(choose(_run_of(record), record["step"])).base is None
    return False


def lora_of(manifest: Manifest) -> LoraConfig | None:
    """Return the settings under which a checkpoint's adapters were trained, if it has any."""
    if manifest.base is None:
        return None
    return parse(LoraConfig, manifest.identity["lora"] | {"base": manifest.base["held"]}, "lora")
