"""Writes small data files, and reads them as training does."""

import io
import itertools
import json
import logging
from pathlib import Path

from fp8train.config.data import DataConfig, DataSource
from fp8train.data.corpus import Corpus
from fp8train.data.notes import Notes
from fp8train.data.preview import first_documents
from fp8train.data.readers.reader import Reader
from fp8train.data.sources import Sources
from fp8train.data.tokenizer import ByteTokenizer, load_tokenizer


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def turns(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def pieces_of(path, notes=None, **options):
    reader, notes = Reader(DataSource(str(path), **options)), notes or Notes()
    notes.extend(reader.notes.entries())
    return list(reader.pieces(notes))


def corpus_of(seq_len=10, seed=0, vocabulary=None, **options):
    """Its cache is in the current folder, unless `cache_dir` says."""
    config = DataConfig(**{"cache_dir": "cache"} | options)
    return Corpus(Sources(config, load_tokenizer(config.tokenizer), vocabulary), seq_len, seed)


def tokens(corpus):
    stored = corpus.parts["data"].cache
    return stored.read(0, len(stored)).tolist()


def shown(ids, scored):
    """Bytes as text, with what is scored between braces, and $ for the end token."""
    groups = itertools.groupby(zip(ids, scored, strict=True), lambda pair: pair[1])
    parts = (
        (on, bytes(int(n) for n, _ in group).replace(b"\xff", b"$").decode())
        for on, group in groups
    )
    return "".join(f"{{{text}}}" if on else text for on, text in parts)


def show(path, count=9, **options):
    """The documents of `prepare --show` under the byte tokenizer, and its notices, a line each.

    It leaves out the command itself, since composing a config is nine tenths of its time.
    """
    logger, handler = logging.getLogger("fp8train"), logging.StreamHandler(notices := io.StringIO())
    logger.addHandler(handler)
    try:
        sources = Sources(DataConfig(str(path), **options), ByteTokenizer())
        documents = first_documents(sources, count, 2**10)
    finally:
        logger.removeHandler(handler)
    return [shown(x["tokens"], x["scored"]) for x in documents], notices.getvalue()
