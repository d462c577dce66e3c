"""Opens a config's data, and fills in the settings that depend on it. Needs no JAX."""

import logging

from fp8train.config.schema import Config
from fp8train.data.corpus import Corpus
from fp8train.data.tokenizer import load_tokenizer
from fp8train.telemetry.console import tokenizing

log = logging.getLogger(__name__)


def open_corpus(config: Config) -> tuple[Config, Corpus]:
    """The resolved config, and its corpus."""
    tokenizer = load_tokenizer(config.data.tokenizer)
    config.model.resolved(tokenizer.size)  # A misfit is refused before hours of tokenizing.
    with tokenizing() as progress:
        corpus = Corpus(config.data, tokenizer, config.seq_len, config.seed, progress)
    steps = corpus.steps_for(config.epochs, config.batch_size) if config.epochs else config.steps
    assert steps
    for notice in config.optimizer.notices(steps):
        log.warning(notice)
    return config.resolved(steps=steps, tokenizer_size=tokenizer.size), corpus
