"""Opens a config's data, and fills in the settings that depend on it. Needs no JAX."""

import logging
import math
from dataclasses import replace

from fp8train.config.schema import Config, MLPConfig
from fp8train.data.corpus import Corpus
from fp8train.data.images import Images
from fp8train.data.tokenizer import load_tokenizer
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.runs.length import last_step
from fp8train.tracking.console import tokenizing

log = logging.getLogger(__name__)


class Inputs:
    """A run's data, and its config as `asked`: with nothing that follows the length filled in."""

    def __init__(self, config: Config) -> None:
        self.data: Corpus | Images
        tokenizer = load_tokenizer(config.data.tokenizer)
        config.model.resolved(tokenizer.size)  # A misfit is refused before hours of tokenizing.
        if isinstance(config.model, MLPConfig):
            self.data = Images(config.data, config.model, config.seed)
            each_epoch = config.eval.every or math.ceil(self.data.size / config.batch_size)
            config = replace(config, eval=replace(config.eval, every=each_epoch))
        else:
            with tokenizing() as progress:
                self.data = Corpus(config.data, tokenizer, config.seq_len, config.seed, progress)
            if self.data.packed:
                config = replace(config, data=replace(config.data, pack=True))
        self.asked, self._tokenizer_size = config, tokenizer.size

    def last_step(self, progress: Progress | None = None) -> int:
        return last_step(self.asked, self.data.size, progress or Progress(0, self.data.start()))

    def resolved(self, steps: int) -> Config:
        return self.asked.resolved(steps=steps, tokenizer_size=self._tokenizer_size)

    def give_notices(self, resolved: Config) -> None:
        assert resolved.steps
        for notice in self.asked.optimizer.notices(resolved.steps):
            log.warning(notice)


def open_data(config: Config) -> tuple[Config, Corpus | Images]:
    """The resolved config of a new run, and its data."""
    inputs = Inputs(config)
    resolved = inputs.resolved(inputs.last_step())
    inputs.give_notices(resolved)
    return resolved, inputs.data
