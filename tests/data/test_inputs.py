"""Rows as people really have them, each with what it must teach."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train.config.data import DataConfig
from fp8train.data.chat.conversation import prompt_of
from fp8train.data.encoders import Encoder
from fp8train.data.notes import Notes
from fp8train.data.readers.data_file import DataFile, Reading
from fp8train.data.readers.prompts import read_prompts
from fp8train.data.readers.records import RowReader
from fp8train.data.tokenizer import ByteTokenizer
from fp8train.errors import UsageError
from tests.data.helpers import corpus_of, pieces_of, show, tokens, turns, write_lines
from tests.helpers import ROOT
from tests.inference.test_bad_input import refused

INPUTS = ROOT / "tests/fixtures/inputs"


def shown_of(rows, **options):
    write_lines("a.jsonl", rows)
    return show("a.jsonl", **options)


def exchange(question, answer):
    return f"User:\n{question}\n\nAssistant:\n{{{answer}$}}"


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("preference.jsonl", exchange("When do I prune tree 0?", "In late winter.")),
        ("verifiable.jsonl", exchange("How many legs have three spiders?", "24")),
        ("zero_input.jsonl", exchange("Add one to the input.\n\n0", "1")),
        (
            "escapes.jsonl",
            exchange(
                "Escape U+10900", r'It is "\ud802\udd00" in JSON, and \ud83d\ude00 is a smile.'
            ),
        ),
    ],
)
@pytest.mark.parametrize("special", [None, "tokens"])
def test_what_a_file_teaches(name, first, special):
    documents, notices = show(INPUTS / name, special_tokens=special)
    assert (documents[0], notices) == (first, "")


GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "good", "rejected": "bad"},
        {"prompt": turns("q"), "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": turns("q", "good"), "rejected": turns("q", "bad")},
        {"conversations": turns("q"), "chosen": GOOD, "rejected": BAD},
        {"messages": turns("q", "bad"), "chosen": "good", "rejected": "bad"},
        {"question": "q", "response": "bad", "chosen": "good", "rejected": "bad"},
        {"prompt": "q", "completion": "good", "label": True},
        {"prompt": "q", "response": "good", "chosen": True, "rejected": False},
        {"problem": "q", "solution": "good"},
    ],
)
def test_only_the_good_answer_is_learned(cli, row):
    marks = [
        {"label": False},
        {"label": "False"},
        {"kto_tag": False},
        {"is_correct": 0},
        {"chosen": False, "rejected": True},
    ]
    bad = [{"prompt": "q", "completion": "bad"} | mark for mark in marks]
    bad.append({"prompt": "q", "completion": "bad", "chosen": None, "rejected": "bad"})
    documents, notices = shown_of([row, *bad])
    assert documents == [exchange("q", "good")]
    assert "skipped 5 rows whose answer is marked as bad" in notices


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "q", "completion": "a", "label": 0}, 'line 1: a "label" of 0'),
        ({"question": "q", "choices": ["a", "b"], "answer": 1}, 'needs its "choices"'),
        ({"prompt": "How many legs?", "ground_truth": "8"}, '"prompt", "ground_truth"'),
        ({"input_ids": [1, 2], "seq_lengths": [3]}, "does not fit its 2 tokens"),
    ],
)
def test_a_row_that_could_teach_the_wrong_thing_is_refused(cli, row, cause):
    write_lines("a.jsonl", [row])
    refused(cli("prepare", "data.path=a.jsonl", "--show", 1), cause)


@pytest.mark.parametrize("printed", ["arguments | tojson", "arguments", "arguments + ''"])
def test_arguments_that_are_json_text_are_trained_as_json(cli, printed):
    source = (INPUTS / "calls.jinja").read_text().replace("<|im_end|>", "<|end|>")
    Path("t.jinja").write_text(source.replace("arguments | tojson", printed))
    (text,), _ = show(INPUTS / "openai_calls.jsonl", chat_template="t.jinja")
    assert '{CALL tide {"port": "Brest"}$}' in text


def test_a_greeting_is_context_and_a_row_with_no_answer_is_counted(cli):
    rows = json.loads((INPUTS / "sharegpt_opens.json").read_text())
    assert len(show(INPUTS / "sharegpt_opens.json", count=99)[0]) == len(rows)
    greeted = [{"messages": turns("", "Hi", "q", "a")[1:]}, {"messages": turns("q")}]
    documents, notices = shown_of(greeted)
    assert documents == ["Assistant:\nHi$\n\n" + exchange("q", "a")]
    assert "skipped 1 row with no answer to learn: a.jsonl, line 2" in notices

    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('no') }}{% endif %}"
    Path("t.jinja").write_text(strict + "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    documents, notices = shown_of(greeted, chat_template="t.jinja")
    assert documents == ["q${a$}"] and "no opening greeting" in notices


@pytest.mark.parametrize("name", ["tools_as_names.jsonl", "reasoning_list.jsonl"])
def test_a_misshapen_row_is_refused_by_line(cli, name):
    refused(cli("prepare", f"data.path={INPUTS / name}", "--show", 1), f"{name}, line 1: ")


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", ""), ("a.csv", "text\n"), ("a.txt", "\n")])
def test_a_file_with_no_document_is_not_shown_as_empty(cli, name, text):
    Path(name).write_text(text)
    refused(cli("prepare", f"data.path={name}", "--show", 1), "has no document")


@pytest.mark.parametrize("dropped", ["position_ids", "seq_lengths"])
def test_rows_that_were_packed_elsewhere_come_apart(cli, dropped):
    rows = list(map(json.loads, (INPUTS / "packed_ids.jsonl").read_text().splitlines()))
    write_lines("a.jsonl", [row | {dropped: None} for row in rows])
    paths = ("a.jsonl", f"{INPUTS}/unpacked_ids.jsonl")
    packed, apart = (tokens(corpus_of(64, path=path, vocabulary=257)) for path in paths)
    assert packed == apart


def test_documents_that_are_numbered_or_all_scored_come_apart_too(cli):
    rows = [{"input_ids": [97, 98, 99, 100, 0], "attention_mask": [1, 1, 2, 2, 0]}]
    rows.append({"input_ids": [97, 98, 99, 100], "cu_seqlens": [0, 2, 4]})
    assert shown_of(rows)[0] == ["a{b}", "c{d}"] * 2


def test_a_folder_that_datasets_saved_has_its_splits(cli):
    import datasets

    shutil.copytree(INPUTS / "saved_splits", "saved")
    theirs = datasets.load_from_disk("saved")
    theirs.map(lambda row: {"text": "cached beside the data"})

    def ours(**how):
        return [piece.text for piece in pieces_of("saved", **how)]

    assert ours() == list(theirs["train"]["text"]) and len(ours()) == 20
    assert ours(split="test+train[:2]") == [*theirs["test"]["text"], *theirs["train"]["text"][:2]]
    assert (
        corpus_of(path="saved", val_split="test").parts["data"].held_out.cache.manifest.documents
        == 5
    )
    refused(cli("prepare", "data.path=saved", "data.split=tset"), "Did you mean test?")


def test_a_test_set_beside_a_training_set_is_not_trained_on(cli):
    Path("data").mkdir()
    for name in ("train-0.jsonl", "more.jsonl", "test.jsonl", "dev.txt", "test_it.py"):
        Path("data", name).write_text(json.dumps({"text": name}) if "json" in name else name)
    documents, notices = show("data")
    assert documents == ["{more.jsonl$}", "{test_it.py$}", "{train-0.jsonl$}"]
    assert 'left out 1 file of the split "test"' in notices
    Path("data/train-0.jsonl").unlink()
    assert len(show("data")[0]) == 4


def test_prompts_are_read_as_training_reads_rows(tmp_path):
    def read(path):
        return [[(m.role, m.content) for m in x.messages] for x in read_prompts(path)]

    asked = ("user", "Bed 3?")
    systems = ["Answer in Dutch.", "Shout every word you say."]
    assert read(INPUTS / "ask.jsonl") == [*([("system", x), asked] for x in systems), [asked]]
    rows = [
        {"messages": turns("Bed 3?", "ash")},
        {"instruction": "Bed", "input": 3, "output": "ash"},
    ]
    write_lines(tmp_path / "a.jsonl", rows)
    assert read(tmp_path / "a.jsonl") == [[asked], [("user", "Bed\n\n3")]]


def test_names_from_the_data_reach_the_terminal_as_text(cli):
    write_lines("a.jsonl", [{"\x1b[2Ja\nb": 1}])
    refused(outcome := cli("prepare", "data.path=a.jsonl"), r"\x1b[2Ja\nb")
    Path("data").mkdir()
    Path("data/\x1b]0;x\x07.jsonl").write_text("{")
    refused(other := cli("prepare", "data.path=data"), r"\x1b]0;x\x07.jsonl")
    assert "\x1b" not in outcome.err + other.err


NAMES = st.sampled_from(
    [
        *("messages", "prompt", "completion", "instruction", "input", "output", "chosen", "answer"),
        *(
            "rejected",
            "label",
            "system",
            "tools",
            "history",
            "chat_template_kwargs",
            "text",
            "role",
        ),
        *(
            "input_ids",
            "labels",
            "position_ids",
            "seq_lengths",
            "attention_mask",
            "content",
            "from",
        ),
        *("value", "tool_calls", "function_call", "function", "name", "arguments", "type"),
        *("thinking", "reasoning_content", "weight"),
    ]
)
WORDS = st.sampled_from(
    ["user", "assistant", "tool", "text", "thinking", "<|end|>", "", "[]", "{}"]
)
VALUES = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
FIELDS = st.dictionaries(NAMES, VALUES, max_size=2)
CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
CHATS = st.tuples(*(FIELDS.map(x.__or__) for x in (*turns("q", "a"), CALLED))).map(list)
SOUND = st.sampled_from([{"prompt": "q", "answer": "a"}, {"input_ids": [1, 2]}, {"rejected": "b"}])
ROWS = st.builds(dict.__or__, SOUND | CHATS.map(lambda x: {"messages": x}), FIELDS)
ENCODER = Encoder(DataConfig(), ByteTokenizer(), None, packed=True)


@settings(max_examples=400)
@given(ROWS)
def test_any_row_is_read_or_refused_by_its_line(row):
    reading = Reading(DataFile("a.jsonl", "json", 1, []))
    try:
        pieces = list(RowReader(reading, [(7, row)]).pieces([(7, row)], Notes()))
        for _, ids, scored in ENCODER.encode(pieces, Notes()):
            assert scored is None or (len(scored) == len(ids) and np.any(scored))
    except UsageError as error:
        assert str(error).startswith(("a.jsonl, line 7: ", "a.jsonl has no field"))
    with contextlib.suppress(ValueError):
        prompt_of(dict(row), "")
