"""A model's loss on all of some data: in whole rows, or a token at a time through the KV cache."""

import collections
import itertools
from collections.abc import Iterator

import jax
import numpy as np

from fp8train.config.data import DataConfig
from fp8train.data import flags
from fp8train.data.cache.tokens import Span
from fp8train.data.rows import Rows, count_targets, cut_rows, padded_batches
from fp8train.data.sources import Sources
from fp8train.decoding.scheduler import Request, decode
from fp8train.errors import UsageError
from fp8train.inference.runner import Runner
from fp8train.inference.source import Source
from fp8train.tracking.data_progress import tokenizing

_BATCH_TOKENS = {"cpu": 2048, "gpu": 16_384}  # on each device of "data"
_SLOTS = 16

Totals = Iterator[tuple[float, int]]
"""For each batch, its summed loss and its count of targets."""


def open_rows(source: Source, data: DataConfig, seq_len: int | None = None) -> tuple[Rows, int]:
    """Cut the data into rows as training does. Also returns a length that holds the longest.

    By default that is the source's own, or more if a conversation needs it and the context allows.
    """
    tokenizer = source.text.tokenizer
    with tokenizing() as progress:
        sources = Sources(data, tokenizer, source.model.vocab_size, progress)
        encoder, caches = sources.open()
        (reader,), (cache,) = sources.readers.values(), caches.values()
        # The end of a lone text file is where the file was cut, and no part of its text.
        lone = cache.manifest.documents == 1 and reader.is_plain_text
        span = Span(cache, 0, len(cache) - len(tokenizer.end) * lone)
        if not seq_len:
            whole = (longest := sources.longest_conversation() - 1) + -longest % 16
            seq_len = max(source.seq_len, min(whole, source.model.longest))
        seq_len = min(seq_len, len(span) + -len(span) % 16)
        rows = cut_rows(span, seq_len, reader.label, progress, packed=encoder.packed)
    if not rows.count:
        raise UsageError(f"{reader.label} is one token, so there is nothing to predict. Add text.")
    return rows, seq_len


def score_rows(runner: Runner, rows: Rows, seq_len: int) -> Totals:
    """Score whole rows, as training's evaluation does."""
    shape = batch_shape(runner, rows.count, seq_len)
    for batch, lengths in padded_batches(_each(rows), shape, flags.PADDING):
        placed = jax.device_put(batch, runner.layout.sharding(("batch", None), shape))
        yield float(np.asarray(runner.losses(placed), float).sum()), count_targets(batch, lengths)


def batch_shape(runner: Runner, rows: int, seq_len: int) -> tuple[int, int]:
    """Return the shape of the batches in which so many rows are scored."""
    device = runner.layout.mesh.devices.flat[0]
    fitting = max(_BATCH_TOKENS.get(device.platform, 2048) // seq_len, 1) * runner.rows(1)
    return runner.rows(min(rows, fitting)), seq_len + 1


def score_through_cache(runner: Runner, rows: Rows, seq_len: int, cache: str | None) -> Totals:
    """Score each token from the KV cache, by the step that generates."""
    engine, weights = runner.engine(min(rows.count, _SLOTS), seq_len, cache)
    pieces = (x for row in _each(rows) for x in np.split(row, np.flatnonzero(row & flags.FIRST)))
    documents = (x for x in pieces if len(x) > 1)  # The others, such as padding, have no target.
    while group := list(itertools.islice(documents, 16 * _SLOTS)):
        requests = [
            Request(ids[:1], len(ids) - 1, forced=ids[1:])
            for ids in ((document & flags.ID).tolist() for document in group)
        ]
        pending = collections.deque(zip(group, requests, strict=True))
        for _ in decode(engine, weights, requests):
            while pending and pending[0][1].done:
                document, request = pending.popleft()
                scored = document[1:] & flags.UNSCORED == 0
                yield float(np.sum(request.losses, where=scored)), int(scored.sum())


def _each(rows: Rows) -> Iterator[np.ndarray]:
    return (rows[index] for index in range(rows.count))
