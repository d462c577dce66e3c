"""A command's SOURCE: a run folder, a Hugging Face model folder or a Hub name."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax

from fp8train.config.compose import shipped
from fp8train.config.model import ModelConfig
from fp8train.config.parse import parse
from fp8train.config.registry import MIXERS
from fp8train.data.text_format import TextFormat
from fp8train.errors import UsageError, suggest
from fp8train.hub import ModelFiles, local_path
from fp8train.inference.served import published_scales
from fp8train.models import quantized
from fp8train.models.carried import Carried
from fp8train.models.hub_config import pretrained_model
from fp8train.models.huggingface import Safetensors
from fp8train.models.lora import Lora, tuning_of
from fp8train.models.stored import Arrays, Read, reader
from fp8train.models.transformer import Tuning, stored_parts
from fp8train.parallel.layout import Layout
from fp8train.precision.recipe import RECIPES, Recipe
from fp8train.runs import preflight
from fp8train.runs.base import Base, lora_of, moved
from fp8train.runs.checkpoint.files import read_arrays
from fp8train.runs.checkpoint.manifest import Damaged, read_manifest
from fp8train.runs.checkpoint.store import Step, choose, split_step
from fp8train.runs.folder import CARRIED, read_config
from fp8train.runs.needs import naming_plugins
from fp8train.runs.text import text_of_run

SEQ_LEN = 1024  # of an imported model's evaluation

Loader = Callable[[Layout, bool], tuple[Read, Arrays]]
"""Opens the weights, with any adapters; and, if asked for, a run's scales."""


@dataclass(frozen=True)
class Source:
    """A model to run or to export. Opening one is quick: only `load` touches the weights."""

    model: ModelConfig  # resolved, with its context
    text: TextFormat
    load: Loader
    seq_len: int
    trained_in: dict[str, Any] | None = None  # a run's `precision` section
    packed: bool = False
    chatted: bool = False  # whether it is a run that learned conversations
    run: Path | None = None
    step: int | None = None  # of its checkpoint
    tuning: Tuning = field(default_factory=Tuning)
    base: Base | None = None  # of its adapters
    base_is_named: bool = False  # by the command, and so is yet to be checked
    rounds_inputs: tuple[str, ...] = ()  # the formats in which it is published to take inputs
    input_scales: Callable[[], Arrays] = dict  # reads the state of `Served` for those
    needs: tuple[str, ...] = ()  # the model itself; or a run's base, where it lay and where it lies
    carried: Callable[[], Carried | None] = lambda: None  # opens what it has beside the text model

    def precision(self, name: str | None) -> dict[str, Any]:
        """Return the section that `--precision` names: by default a run's own, or else bf16."""
        if name is None and self.trained_in:
            return self.trained_in
        known = {own: {"recipe": own} for own in RECIPES.added()} | shipped("precision")
        if name is not None and name not in known:
            raise UsageError(f"--precision {name} is not known. {suggest(name, known)}")
        return known[name or "bf16"]

    def check_recipe(self, section: dict[str, Any], recipe: Recipe) -> None:
        """Refuse a recipe, given with its section, that cannot run this model."""
        lora = vars(self.tuning.settings) if isinstance(self.tuning, Lora) else {}
        settings = {"model": vars(self.model), "lora": lora, "precision": section}
        preflight.check_recipe(settings, recipe)

    @property
    def rounds_its_base(self) -> bool:
        """Whether it has adapters that were trained over FP8 weights."""
        if not (isinstance(self.tuning, Lora) and self.trained_in):
            return False
        return self.tuning.held == "fp8" or self.trained_in["recipe"] != "wide"


def open_source(name: str, step: Step = None, base: str | None = None) -> Source:
    """Open a run, a model folder or a Hub name. `base` is where a LoRA run's base has moved."""
    path = local_path(name)
    run, named = split_step(name) if "@" in name else (path, None)
    if named is not None and (run / "checkpoints").is_dir():
        if step is not None:
            raise UsageError(f"{name} names a step, and so does --step. Drop one.")
        path, step = run, named
    is_run = any((path / entry).exists() for entry in ("checkpoints", "config.yaml"))
    if name and is_run and not (path / "config.json").exists():
        return _open_run(path.absolute(), step, base)
    _refuse_base(name, base)
    if step is not None:
        raise UsageError(f"--step chooses a run's checkpoint, but {name} is not a run. Drop it.")
    files = ModelFiles(name)
    model, text = pretrained_model(files), TextFormat.of_files(files)
    model = model.resolved(text.tokenizer.rows_needed(model))
    seq_len = min(model.context or SEQ_LEN, SEQ_LEN)
    weights = functools.cache(lambda: Safetensors(files, model))
    rounded = quantized.rounds_inputs(quantized.declared(files))
    return Source(
        model,
        text,
        lambda layout, scaled: (weights(), {}),
        seq_len,
        rounds_inputs=rounded,
        input_scales=lambda: published_scales(weights(), model, rounded),
        needs=(name, *([files.base.name] if files.base else [])),
        carried=lambda: weights().carried,
    )


def _refuse_base(name: Any, base: str | None) -> None:
    if base is not None:
        raise UsageError(f"--base is for a LoRA run whose base has moved. {name} is none. Drop it.")


def _open_run(run: Path, step: Step, place: str | None) -> Source:
    checkpoint = choose(run, step)
    with _refusing_damage(checkpoint):
        manifest = read_manifest(checkpoint)
    identity = manifest.identity
    if "kind" in identity["model"]:
        raise UsageError(f"{run} trained model=mlp, which reads no text. Give a language model.")
    model = parse(ModelConfig, identity["model"], "model")
    with naming_plugins(run):
        for mixer in model.mixers:
            MIXERS.check(mixer, "model.mixers")
    with contextlib.suppress(UsageError):  # An export hands the weight of its loss on.
        model = replace(model, balance_loss=read_config(run)["model"].get("balance_loss"))
    if not manifest.base or "seed" in manifest.base:
        _refuse_base(run, place)
    base = Base(model, moved(manifest.base, place), "--base") if manifest.base else None
    tuning = tuning_of(lora_of(manifest))

    def load(layout: Layout, scaled: bool) -> tuple[Read, Arrays]:
        names = manifest.arrays.keys() & ({"weights", "scales"} if scaled else {"weights"})
        wanted = {item: manifest.arrays[item] for item in names}
        with _refusing_damage(checkpoint):
            items = read_arrays(checkpoint, manifest, wanted, stored_parts(model, tuning), layout)
        read = reader(items["weights"], base.reader(layout) if base else None)
        return read, jax.device_get(items.get("scales", {}))

    return Source(
        replace(model, context=max(model.context or 0, identity["seq_len"])),
        text_of_run(run, identity["data"]["tokenizer"]),
        load,
        identity["seq_len"],
        manifest.precision,
        packed=identity["data"].get("pack", False),
        chatted=identity["data"].get("chat", False),
        run=run,
        step=int(checkpoint.name),
        tuning=tuning,
        base=base,
        base_is_named=place is not None,
        needs=tuple(filter(None, [place, (manifest.base or {}).get("pretrained")])),
        carried=base.carried if base else lambda: Carried.kept_in(run / CARRIED, model),
    )


@contextlib.contextmanager
def _refusing_damage(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        fix = "Choose another step with --step."
        raise UsageError(f"{checkpoint} is damaged: {error}. {fix}") from error
