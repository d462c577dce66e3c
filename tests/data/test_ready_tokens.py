"""Rows that are tokens already, and Megatron's files."""

import struct
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from fp8train.data.readers import data_file, token_rows
from tests.data.helpers import corpus_of, show, tokens, write_lines
from tests.inference.test_bad_input import refused

ABCD = list(b"abcd")


@pytest.mark.parametrize(
    ("beside", "wanted"),
    [
        ({}, "{abcd}"),
        ({"labels": ABCD, "attention_mask": [1, 1, 1, 0]}, "{abc}"),
        ({"labels": [-100, -100, 99, 100]}, "ab{cd}"),
        ({"labels": [-100, -100, 99, -100], "attention_mask": [0, 1, 1, 1]}, "b{c}d"),
        ({"completion_mask": [0, 0, 0, 1]}, "abc{d}"),
        ({"loss_mask": [False, True, False, True]}, "a{b}c{d}"),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_ids_are_read_as_they_are(cli, beside, wanted, name):
    write_lines("a.jsonl", rows := [{"input_ids": ABCD} | beside])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert show(name) == ([wanted], "")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 256]}, "the token 256 is outside the vocabulary of 256"),
        ({"input_ids": [1, -1]}, "the token -1"),
        ({"input_ids": [1, 2**70]}, "whole numbers"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [[1, 2]]}, "whole numbers"),
        ({"input_ids": ABCD, "labels": [98, 99, 100, -100]}, "unshifted"),
        ({"input_ids": ABCD, "loss_mask": [1]}, "1 entries for 4 tokens"),
    ],
)
def test_a_bad_row_is_refused_by_line(cli, row, cause):
    write_lines("a.jsonl", [{"input_ids": ABCD}] * 2 + [row])
    refused(cli("prepare", "data.path=a.jsonl"), "a.jsonl, line 3", cause)


def test_the_models_vocabulary_counts_even_once_they_are_cached(cli):
    write_lines("a.jsonl", [{"ids": ABCD}] * 9 + [{"ids": [70_000, 1]}])
    corpus = corpus_of(4, vocabulary=70_001, path="a.jsonl", text_field="ids")
    assert tokens(corpus) == [*ABCD * 9, 70_000, 1]
    settings = ["prepare", "data.path=a.jsonl", "data.text_field=ids", "data.cache_dir=cache"]
    refused(cli(*settings, "model.vocab_size=1000"), "line 10: the token 70,000")
    assert cli(*settings, "model.vocab_size=70001", "seq_len=4").code == 0


def write_megatron(prefix, documents, dtype="<u2"):
    """Each document is a list of sequences."""
    sequences = [np.array(ids, dtype) for document in documents for ids in document]
    Path(f"{prefix}.bin").write_bytes(b"".join(ids.tobytes() for ids in sequences))
    index = b"MMIDIDX\0\0" + struct.pack("<QB", 1, {"<u2": 8, "<i4": 4}[dtype])
    index += struct.pack("<QQ", len(sequences), len(documents) + 1)
    index += np.array([len(ids) for ids in sequences], "<i4").tobytes()
    index += np.cumsum([0] + [ids.nbytes for ids in sequences[:-1]], dtype="<i8").tobytes()
    index += np.cumsum([0, *map(len, documents)], dtype="<i8").tobytes()
    Path(f"{prefix}.idx").write_bytes(index)


@pytest.mark.parametrize("path", ["d/a_text", "d/a_text.bin", "d/a_text.idx", "d", "d/*"])
@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
def test_megatrons_pair(cli, monkeypatch, path, dtype):
    monkeypatch.setattr(token_rows, "_WINDOW", 3)
    monkeypatch.setattr(data_file, "BATCH_CHARS", 12)
    Path("d").mkdir()
    write_megatron("d/a_text", [[ABCD[:2], ABCD[2:]], [[101, 255]]] * 4, dtype)
    assert show(path) == (["{abcd}", "{e$}"] * 4, "")
    assert tokens(corpus_of(4, path=path, workers=1)) == [*b"abcde\xff"] * 4


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("a.bin", lambda x: x[:-2], "needs more than"),
        ("a.bin", lambda x: x + b"\0\0", "cover 16 of 18 bytes"),
        ("a.bin", lambda x: x[:-1] + b"\1", "a.bin, document 2: the token 356"),
        ("a.idx", lambda x: x[:-8], "cut short"),
        ("a.idx", lambda x: x[:20], "cut short"),
        ("a.idx", lambda x: b"TNTIDX" + x[6:], "its header"),
    ],
)
def test_a_damaged_pair(cli, name, change, cause):
    write_megatron("a", [[ABCD]] * 2)
    Path(name).write_bytes(change(Path(name).read_bytes()))
    refused(cli("prepare", "data.path=a"), cause)


def test_a_pair_cannot_be_sliced(cli):
    Path("d").mkdir()
    write_megatron("d/a", [[ABCD]] * 4)
    refused(cli("prepare", "data.path=d", "data.split=train[:2]"), "cannot slice", "max_tokens")
