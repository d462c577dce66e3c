"""Opens a config's data, and fills in the settings that depend on it. Needs no JAX."""

import logging
import math
from dataclasses import replace

from fp8train.config.schema import Config, MLPConfig
from fp8train.data.corpus import Corpus
from fp8train.data.images import Images
from fp8train.data.tokenizer import load_tokenizer
from fp8train.telemetry.console import tokenizing

log = logging.getLogger(__name__)


def open_data(config: Config) -> tuple[Config, Corpus | Images]:
    """The resolved config, and its data."""
    data: Corpus | Images
    tokenizer = load_tokenizer(config.data.tokenizer)
    config.model.resolved(tokenizer.size)  # A misfit is refused before hours of tokenizing.
    if isinstance(config.model, MLPConfig):
        data = Images(config.data, config.model, config.seed)
        each_epoch = config.eval.every or math.ceil(data.size / config.batch_size)
        config = replace(config, eval=replace(config.eval, every=each_epoch))
    else:
        with tokenizing() as progress:
            data = Corpus(config.data, tokenizer, config.seq_len, config.seed, progress)
        if data.packed:
            config = replace(config, data=replace(config.data, pack=True))
    steps = config.steps
    if config.epochs:
        steps = max(int(config.epochs * data.size / config.batch_size), 1)
    assert steps
    for notice in config.optimizer.notices(steps):
        log.warning(notice)
    return config.resolved(steps=steps, tokenizer_size=tokenizer.size), data
