"""No document is both held out and trained on."""

import collections
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train.config.data import WeightedSource
from fp8train.data import flags
from tests.data.helpers import corpus_of, write_lines
from tests.data.test_inputs import INPUTS


def texts(span):
    """Its documents, the byte tokenizer's end token being the last of each."""
    content = bytes((span.cache.read(span.start, span.stop) & flags.ID).astype(np.uint8))
    return collections.Counter(content.split(b"\xff")[:-1])


def chats(*answers):
    return [{"prompt": "q", "completion": str(answer)} for answer in answers]


def test_all_copies_of_a_held_out_conversation_are_held_out(cli):
    part = corpus_of(64, path=f"{INPUTS}/repeated.jsonl").parts["data"]
    train, held_out = texts(part.train), texts(part.held_out)
    assert not train.keys() & held_out.keys()
    assert (train.total(), held_out.total()) == (57, 3)


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 12) | st.integers(0, 10**6), min_size=4, max_size=60),
    st.integers(5, 99),
)
def test_the_parts_share_nothing_and_lose_nothing(answers, stretch):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("fp8train.data.held_out._SCAN_TOKENS", stretch)
        patch.setattr("fp8train.data.held_out._BLOCK", stretch // 5)
        write_lines(path := Path(folder, "a.jsonl"), chats(*answers))
        part = corpus_of(64, path=str(path), cache_dir=folder).parts["data"]
        train, held_out = texts(part.train), texts(part.held_out)
    assert train and not train.keys() & held_out.keys()
    assert (train + held_out).total() == len(answers)
    assert bool(held_out) == (len(set(answers)) > 1)


def test_a_conversation_that_is_repeated_for_its_weight_stays_in_training(cli):
    write_lines("a.jsonl", chats(*range(50), *["who I am"] * 50))
    part = corpus_of(64, path="a.jsonl").parts["data"]
    assert max(texts(part.train).values()) == 50 and texts(part.held_out)


def test_what_val_path_or_another_source_holds_out_is_not_trained_on(cli):
    for name, answers in {"a": range(9), "b": range(5, 20), "val": (3, 7, 99)}.items():
        write_lines(f"{name}.jsonl", chats(*answers))
    sources = {"a": WeightedSource("a.jsonl", "val.jsonl"), "b": WeightedSource("b.jsonl")}
    a, b = corpus_of(64, sources=sources).parts.values()
    held_out = texts(a.held_out) + texts(b.held_out)
    assert not (texts(a.train) + texts(b.train)).keys() & held_out.keys()
    assert (a.copies, b.copies, texts(a.train).total()) == (2, 1, 7)


def test_copies_of_a_held_out_text_are_dropped(cli, monkeypatch):
    monkeypatch.setattr("fp8train.data.held_out._SCAN_TOKENS", 16)
    write_lines("a.jsonl", [{"text": f"text number {n % 20:02}"} for n in range(60)])
    part = corpus_of(path="a.jsonl", val_fraction=2 / 60).parts["data"]
    assert list(texts(part.held_out)) == [b"text number 18", b"text number 19"]
    assert texts(part.train) == {b"text number %02d" % n: 3 for n in range(18)}


def test_a_large_sets_split_is_worked_out_once(cli, monkeypatch):
    monkeypatch.setattr("fp8train.data.held_out._STORED_FROM", 0)
    first = corpus_of(64, path=f"{INPUTS}/repeated.jsonl")
    monkeypatch.setattr("fp8train.data.sources.documents_of", None)
    again = corpus_of(64, path=f"{INPUTS}/repeated.jsonl")
    assert again.identity() == first.identity()
    assert texts(again.parts["data"].held_out) == texts(first.parts["data"].held_out)
