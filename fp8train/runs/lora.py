"""How a run starts if it, or its parent, has LoRA adapters: its base, and the rows that train."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fp8train.config.model import ModelConfig
from fp8train.config.schema import Config
from fp8train.data.corpus import Corpus
from fp8train.data.dataset import Dataset
from fp8train.data.examples.mixed import Examples
from fp8train.errors import UsageError, warn
from fp8train.files import read_object
from fp8train.hub import ModelFiles
from fp8train.models.carried import Carried
from fp8train.models.hub_config import pretrained_model
from fp8train.models.lora import tuning_of
from fp8train.models.peft_adapter import PeftAdapter
from fp8train.models.stored import reader
from fp8train.models.token_rows import ROWS, unlearned
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.layout import Layout
from fp8train.runs.base import Base, BaseChanged, lora_of
from fp8train.runs.checkpoint.files import read_arrays
from fp8train.runs.checkpoint.manifest import Manifest
from fp8train.runs.checkpoint.store import KEEP, agreed_checkpoints
from fp8train.runs.mirror.copies import ask_to_keep
from fp8train.runs.origin import Beginning, FirstWeights, imported
from fp8train.runs.state import StateSpec, TrainState
from fp8train.stores.faults import StoreFault
from fp8train.stores.urls import run_name


def beginning_of(config: Config, data: Dataset) -> Beginning:
    """Find the start of a new run, with or without adapters. All processes call it together."""
    first = FirstWeights(config, agreed_checkpoints)
    adapted = config.lora.rank or (first.manifest and first.manifest.base)
    return (LoraBeginning if adapted else Beginning)(config, data, first)


def recorded_base(config: Config, record: Mapping[str, Any]) -> Base:
    """The base that a checkpoint has recorded, held as `config` says."""
    return Base.again(config, {**record, "held": config.lora.base})


def check_finished_base(config: Config, base: Base, layout: Layout) -> None:
    """Refuse a finished run's base if it has changed. One that is gone tells nothing."""
    try:
        base.verify(layout)
    except UsageError as error:
        if isinstance(error, BaseChanged) or config.lora.base_path:
            raise


class LoraBeginning(Beginning):
    """Freezes the first weights as the base. A parent's adapters go on, or are merged in."""

    def settings(self, layout: Layout) -> dict[str, Any]:
        """`lora.tokens`, with the parent's. By default, those that the base never learned."""
        config, model, data = self._config, self._config.model, self._data
        assert isinstance(model, ModelConfig) and model.vocab_size
        assert isinstance(data, Corpus | Examples)
        if not config.lora.rank:
            return {}
        tokens = {*(config.lora.tokens or ()), *self._inherited_tokens}
        if (last := max(tokens, default=0)) >= model.vocab_size:
            raise UsageError(
                f"lora.tokens has {last}, and the vocabulary has {model.vocab_size:,}. Drop it."
            )
        base = self.base() if "lora.tokens" in config.blanks and not config.branch_from else None
        if base and "seed" not in base.record:
            used = data.used_tokens()
            found = unlearned(base.reader(layout), model, layout, used, data.tokenizer.added)
            tokens.update(current_group().decide(lambda: sorted(found)))
            if model.source and not self.checkpoint:  # All rows that it gains are new.
                rows = pretrained_model(ModelFiles(model.source)).vocab_size or 0
                tokens.update(range(rows, model.vocab_size))
        values = {"lora.tokens": tuple(sorted(tokens)) or None}
        self._config = config.having(values)
        return values

    def base(self) -> Base | None:
        """A parent that has adapters hands its own base on."""
        config, theirs = self._config, self._first.manifest
        if not config.lora.rank:
            return None
        if theirs and theirs.base:
            return recorded_base(config, theirs.base)
        if self.checkpoint:
            _keep(self.checkpoint)
        elif not self._first.files:
            notice = "with no model.pretrained or init_from, the frozen base is random weights."
            warn(notice, once=True)
        base = Base.new(config, self.checkpoint)
        base.record["held"] = config.lora.base
        return base

    @property
    def _adapter(self) -> PeftAdapter | None:
        return self._first.files.adapter if self._first.files else None

    def _carried(self) -> Carried | None:
        theirs = self._first.manifest
        return (
            recorded_base(self._config, theirs.base).carried() if theirs and theirs.base else None
        )

    def _continued(self, adapter: PeftAdapter, spec: StateSpec) -> TrainState:
        """Start from a PEFT adapter's matrices. What it has for other weights is in the base."""
        skeleton, layout = spec.skeleton, spec.layout
        new = layout.jit(
            lambda key: skeleton.split(skeleton.init(key)), out_shardings=layout.replicated
        )
        fresh = new(jax.random.key(self._config.seed))
        if kept := [*adapter.wide, *adapter.files.replaced]:
            names = ", ".join(
                sorted({name.removesuffix(".weight").rpartition(".")[2] for name in kept})
            )
            warn(
                f"what the adapter has learned for {names} stays, and trains no further.", once=True
            )
        return imported(reader(adapter.continued(fresh, self._config.lora.gain)), spec)

    @property
    def _inherited_tokens(self) -> tuple[int, ...]:
        if self._adapter:
            return tuple(self._adapter.files.tokens)
        lora = self._first.manifest and lora_of(self._first.manifest)
        return (lora and lora.tokens) or ()

    def _state_around_weights(self, spec: StateSpec) -> TrainState | None:
        path, theirs, layout = self.checkpoint, self._first.manifest, spec.layout
        if self._adapter:
            return self._continued(self._adapter, spec)
        if not (path and theirs and theirs.base and (lora := lora_of(theirs))):
            return None  # New adapters come from the seed.
        if self._config.lora.rank and self._config.lora.tokens == lora.tokens:
            return super()._state_around_weights(spec)
        wanted = {"weights": theirs.arrays["weights"]}
        adapters: Any = read_arrays(path, theirs, wanted, {}, layout)["weights"]
        if not self._config.lora.rank:
            model: Any = self._config.model
            base = recorded_base(self._config, theirs.base).reader(layout, in_order=True)
            return imported(tuning_of(lora).merged(model, reader(adapters, base)), spec)
        inherited = np.isin(self._config.lora.tokens or (), self._inherited_tokens)
        for name in spec.skeleton.parts.keys() & set(ROWS.values()):
            rows = np.zeros(spec.skeleton.parts[name].shape, np.float32)  # New rows start at zero.
            rows[inherited] = adapters.get(name, 0)
            adapters[name] = rows
        return imported(reader(adapters), spec)

    def _meaning(self, manifest: Manifest) -> dict[str, Any]:
        """Adapters that go on must match too. Under `init_from`, more tokens' rows may train."""
        config, theirs = self._config, self._first.manifest
        goes_on = config.branch_from or (theirs and theirs.base and config.lora.rank)
        lora = dict(manifest.identity.get("lora", {})) if goes_on else {}
        if not (config.branch_from and config.lora.rank) or "lora.tokens" in config.blanks:
            lora.pop("tokens", None)
        return super()._meaning(manifest) | {"lora": lora}


def _keep(checkpoint: Path) -> None:
    """Mark a checkpoint that adapters will always need, so that its run does not prune it."""
    summary = read_object(checkpoint.parents[1] / "summary.json")
    is_end = (summary.get("status"), summary.get("step")) == ("finished", int(checkpoint.name))
    try:
        if not (is_end or (checkpoint / KEEP).exists()):  # No pruning takes a finished run's last.
            ask_to_keep(checkpoint)
            (checkpoint / KEEP).touch()
    except StoreFault as error:
        warn(
            f"the adapters will always need {run_name(checkpoint)}, which could not be marked as "
            f"kept ({error.kind}). If its run goes on, put an empty file named {KEEP} in that "
            "run's own copy.",
            once=True,
        )
    except OSError as error:
        warn(
            f"the adapters will always need {checkpoint}, which could not be marked as kept "
            f"({error.strerror}). If its run goes on, put an empty file named {KEEP} in it.",
            once=True,
        )
