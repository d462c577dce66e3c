import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8train.config.data import WeightedSource
from fp8train.data.cache.tokens import TokenCache
from fp8train.data.readers import batches, decoding
from fp8train.data.shuffle import shuffled
from tests.data.helpers import corpus_of, pieces_of, tokens
from tests.helpers import prose

TEXT = prose(999)
TOKENS = [*TEXT.encode(), 255]


@pytest.fixture
def open_corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decoding, "CHUNK_BYTES", 50)  # Rows straddle chunks.
    monkeypatch.setattr(batches, "_SEARCH_CHARS", 40)
    (tmp_path / "a.txt").write_text(TEXT)

    def open_corpus(seed=0, **options):
        return corpus_of(seed=seed, **({} if "sources" in options else {"path": "a.txt"}) | options)

    return open_corpus


@given(st.integers(1, 70), st.text(max_size=3))
def test_a_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(index, size, key) for index in range(size)) == list(range(size))


def test_each_epoch_takes_every_training_row_once_in_a_new_order(open_corpus):
    corpus = open_corpus(val_fraction=0.1)
    want = sorted(TOKENS[start : start + 11] for start in range(0, 890, 10))
    first, position = corpus.batch(corpus.start(), 89)
    second, _ = corpus.batch(position, 89)
    assert sorted(first.tolist()) == sorted(second.tolist()) == want
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, open_corpus(1, val_fraction=0.1).batch(corpus.start(), 89)[0])


def test_evaluation_covers_each_held_out_token_once(open_corpus):
    corpus = open_corpus(val_fraction=0.105)

    def targets(cap):
        batches = corpus.held_out_batches("data", 4, cap)
        return [
            t
            for rows, sizes in batches
            for row, n in zip(rows, sizes, strict=True)
            for t in row[1 : n + 1]
        ]

    assert targets(None) == TOKENS[-104:]
    assert len(targets(30)) == 30


def test_sources_mix_by_weight_whatever_the_batch_size(open_corpus, tmp_path):
    (tmp_path / "b.txt").write_text("B" * 300)
    (tmp_path / "held.txt").write_text("held out")
    sources = {"a": WeightedSource("a.txt", weight=3), "b": WeightedSource("b.txt", "held.txt")}
    corpus = open_corpus(sources=sources)
    whole, position = corpus.batch(corpus.start(), 40)
    assert position == {"a": 30, "b": 10}
    assert (whole[:, 0] == ord("B")).sum() == 10
    head, between = corpus.batch(corpus.start(), 7)
    np.testing.assert_array_equal(np.vstack([head, corpus.batch(between, 33)[0]]), whole)
    b = corpus.describe(120)[1]
    assert (b["epochs"], b["training_tokens"], b["held_out_tokens"]) == (1, 301, 9)


def test_skipped_rows_are_counted_and_named(open_corpus, tmp_path, notices):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": TEXT}) + '\n{"text": ""}\n{"id": 3}\n')
    corpus = open_corpus(path="a.jsonl")
    assert tokens(corpus) == TOKENS
    assert corpus.describe(1)[0]["skipped_rows"] == 2
    open_corpus(path="a.jsonl")  # from the cache
    assert notices == ["skipped 2 empty rows or files: a.jsonl, line 2; a.jsonl, line 3"] * 2


def test_a_slice_of_a_folder_of_texts_counts_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    for name in "abc":
        (tmp_path / f"texts/{name}.txt").write_text(name * 50)
    cache = corpus_of(4, path="texts", split="train[1:2]").parts["data"].cache
    assert bytes(cache.read(0, len(cache)).tolist()) == b"b" * 50 + b"\xff"


def test_a_process_reads_only_its_rows(open_corpus, monkeypatch):
    corpus = open_corpus()
    whole, after = corpus.batch({"data": 3}, 8)
    reads, read = [], TokenCache.read
    monkeypatch.setattr(TokenCache, "read", lambda *span: reads.append(span) or read(*span))
    own, position = corpus.batch({"data": 3}, 8, only=[2, 3, 6])
    assert (own.tolist(), position, len(reads)) == (whole[[2, 3, 6]].tolist(), after, 3)


def write_tokenizer(path):
    """A small BPE in the style of Llama 2, which marks the start of a text with a space."""
    merges = [["▁", "t"], ["▁t", "h"], ["▁th", "e"], ["▁", "a"], ["▁", "o"], [".", "\n"]]
    pieces = ["<s>", "</s>", *sorted(set(TEXT) | {"▁"}), *map("".join, merges)]
    special = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": pieces[i], "special": True, **special} for i in (0, 1)
        ],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "model": {"type": "BPE", "vocab": {p: i for i, p in enumerate(pieces)}, "merges": merges},
        "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0},
    }
    path.write_text(json.dumps(definition))
    return pieces


def test_a_long_document_tokenizes_in_pieces_as_it_would_whole(open_corpus, tmp_path):
    pieces = write_tokenizer(tmp_path / "tokenizer.json")
    corpus = open_corpus(tokenizer=".")
    assert len(pieces_of("a.txt")) > 10
    got = [pieces[token] for token in tokens(corpus)]
    assert "".join(got) == "▁" + TEXT.replace(" ", "▁") + "</s>"
    assert got.count("▁the") == TEXT.count(" the")
    assert corpus.tokenizer.size == len(pieces)
