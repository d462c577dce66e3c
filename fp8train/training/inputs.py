"""Opens a config's data, and fills in the settings that depend on it. Needs no JAX."""

from dataclasses import replace
from typing import Any

from fp8train.config.schema import Config
from fp8train.data.dataset import Dataset
from fp8train.data.sources import Begun
from fp8train.data.tokenizer import load_tokenizer
from fp8train.errors import UsageError, warn
from fp8train.parallel.cluster.group import current_group
from fp8train.runs.begun import as_begun, begun_or_inherited
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.runs.length import last_step
from fp8train.training import fitting
from fp8train.training.objectives import objective_of


class Inputs:
    """A run's `data`, and its config as `asked`, which lacks what follows from its length."""

    def __init__(
        self, config: Config, begun: Begun | None = None, mesh: fitting.Mesh | None = None
    ) -> None:
        with current_group().leader_first():  # It downloads what the others then only read.
            tokenizer = load_tokenizer(config.data.tokenizer, begun.tokenizer if begun else None)
        self._begun, self._tokenizer_size = begun, tokenizer.rows_needed(config.model)
        config.model.resolved(self._tokenizer_size)  # A misfit is refused before any tokenizing.
        self.data, self.asked = objective_of(config).open(tokenizer, begun, mesh or _axes(config))

    def resized(self, config: Config) -> "Inputs":
        """Cut the same data for `config`, whose sizes stand as they are, and stay blanks."""
        inputs = Inputs(replace(config, blanks=()), self._begun)
        inputs.asked = replace(inputs.asked, blanks=config.blanks)
        return inputs

    def last_step(
        self, progress: Progress | None = None, earlier: dict[str, Any] | None = None
    ) -> int:
        progress = progress or Progress(0, self.data.start())
        return last_step(self.asked, self.data.size, progress, earlier)

    def resolved(self, steps: int) -> Config:
        return self.asked.resolved(steps=steps, tokenizer_size=self._tokenizer_size)

    def give_notices(self, steps: int) -> None:
        for notice in self.asked.optimizer.notices(steps):
            warn(notice)


def without_data(config: Config, devices: int = 1) -> Config:
    """Resolve a config for a compile: a run's length only sets constants in its schedule.

    The data is read only if it is named, and a size is `auto`. The user is told what that became.
    """
    mesh = _axes(config, devices)
    config = objective_of(fitting.assumed(config, mesh)).assumed(mesh)
    if fitting.is_auto(config):
        why = "there is no data.path to fit."
        if config.data.path or config.data.sources:
            try:
                config, why = Inputs(config, mesh=mesh).asked, ""
            except UsageError as error:  # It may lie on the machines that are yet to be rented.
                why = str(error)
        sizes = f"seq_len={config.seq_len} batch_size={config.batch_size}"
        warn(f"auto is assumed to be {sizes}: {why}" if why else f"the data gives {sizes}.")
    model: Any = config.model
    imported = getattr(model, "source", None) == config.data.tokenizer  # Its config.json will do.
    size = (
        model.vocab_size if imported else load_tokenizer(config.data.tokenizer).rows_needed(model)
    )
    each = config.batch_size * config.seq_len
    steps = max(config.tokens // each, 1) if config.tokens else config.steps or 1000
    return config.resolved(steps=steps, tokenizer_size=size)


def _axes(config: Config, devices: int = 1) -> dict[str, int]:
    return config.mesh_shape._asdict() if config.mesh_shape else {"data": devices}


def open_data(config: Config) -> tuple[Config, Dataset]:
    """Open a new run's data, and resolve its config for it, with no devices."""
    inputs = Inputs(as_begun(config), begun_or_inherited(config))
    inputs.give_notices(steps := inputs.last_step())
    return inputs.resolved(steps), inputs.data
