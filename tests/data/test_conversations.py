"""Chat rows: how they are read, rendered, marked and packed."""

import csv
import itertools
import json

import numpy as np
import pyarrow.parquet
import pytest

from fp8train.data import flags
from fp8train.data.chat.encoder import ChatEncoder
from fp8train.data.chat.template import ChatTemplate
from fp8train.data.notes import Notes
from fp8train.data.readers.piece import Message, Piece
from fp8train.data.readers.prompts import read_prompts
from fp8train.data.tokenizer import ByteTokenizer
from fp8train.errors import UsageError
from tests.data import helpers
from tests.data.helpers import pieces_of, shown, turns, write_lines
from tests.pretrained import CHATML

BYTES = ByteTokenizer()
PAIRS = [("Café, or tea?", 'Tea.\n"Green."'), ("2 + 2", "4")]


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(rows)


FORMS = {
    "messages.jsonl": lambda p: write_lines(p, [{"id": 1, "messages": turns(*x)} for x in PAIRS]),
    "pairs.jsonl": lambda p: write_lines(p, [{"Prompt": a, "Completion": b} for a, b in PAIRS]),
    "mixed.jsonl": lambda p: write_lines(
        p, [{"messages": turns(*PAIRS[0]), "prompt": "x"}, {"prompt": "2 + 2", "completion": "4"}]
    ),
    "sides.jsonl": lambda p: write_lines(
        p, [{"prompt": turns(*x)[:1], "completion": turns(*x)[1:]} for x in PAIRS]
    ),
    "sharegpt.json": lambda p: write_lines(
        p,
        [
            [
                {"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]}
                for a, b in PAIRS
            ]
        ],
    ),
    "parts.jsonl": lambda p: write_lines(
        p, [{"messages": turns(*([{"type": "text", "text": t}] for t in x))} for x in PAIRS]
    ),
    "wrapped.json": lambda p: write_lines(p, [{"data": [{"messages": turns(*x)} for x in PAIRS]}]),
    "columns.json": lambda p: write_lines(
        p, [dict(zip(("prompt", "completion"), zip(*PAIRS, strict=True), strict=True))]
    ),
    "pairs.csv": lambda p: write_table(p, [["Answers"], [], ["prompt", "completion"], *PAIRS]),
    "messages.csv": lambda p: write_table(
        p, [["messages"], *([json.dumps(turns(*x))] for x in PAIRS)]
    ),
    "alpaca.json": lambda p: write_lines(
        p, [[{"instruction": a, "input": "", "output": b} for a, b in PAIRS]]
    ),
    "pandas.csv": lambda p: write_table(p, [["", "messages"], *([0, turns(*x)] for x in PAIRS)]),
    "numpy.csv": lambda p: write_table(p, [["messages"], *([np.array(turns(*x))] for x in PAIRS)]),
    "messages.parquet": lambda p: pyarrow.parquet.write_table(
        pyarrow.table({"messages": [turns(*x) for x in PAIRS]}), p
    ),
}


def read(path, **options):
    return [piece.messages for piece in pieces_of(path, **options)]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_conversations(tmp_path, name):
    FORMS[name](tmp_path / name)
    wanted = [(Message("user", a), Message("assistant", b, True)) for a, b in PAIRS]
    assert read(tmp_path / name) == wanted


@pytest.mark.parametrize("field", [None, "messages"])
def test_a_file_of_one_conversation_is_not_taken_for_rows_of_text(tmp_path, field):
    write_lines(tmp_path / "one.jsonl", [{"messages": turns("a", "b")}])
    wanted = (Message("user", "a"), Message("assistant", "b", True))
    assert read(tmp_path / "one.jsonl", text_field=field) == [wanted]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "hello"}, "must be a list"),
        ({"messages": None}, "must be a list"),
        ({"messages": ["hello"]}, "message 1 must be an object"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "'robot'"),
        ({"messages": [*turns("a"), {"role": "assistant"}]}, 'message 2 must have text as its "co'),
        ({"messages": turns("a", 7)}, "but it is 7"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 'no "name"'),
        ({"messages": turns([{"type": "image"}], "b")}, "message 1 has a part of type 'image'"),
        ({"messages": turns("a", "b"), "audio": "a.wav"}, 'has "audio"'),
        ({"messages": turns("a", "b"), "tools": "some"}, '"tools" must be a list'),
        ({"messages": [{"role": "assistant", "content": "", "train": 2}]}, '"train" of 0 or 1'),
        ({"prompt": "a", "completion": {"a": 1}}, '"completion" must be text'),
        ({"prompt": "a"}, "neither"),
        ("text", "neither"),
    ],
)
def test_a_malformed_row_is_refused_by_line(tmp_path, row, cause):
    write_lines(tmp_path / "a.jsonl", [{"messages": turns("a", "b")}] * 2 + [row])
    with pytest.raises(UsageError, match=f"a.jsonl, line 3: .*{cause}"):
        read(tmp_path / "a.jsonl")


def template_of(source, tmp_path):
    (tmp_path / "t.jinja").write_text(source)
    return ChatTemplate(BYTES, str(tmp_path / "t.jinja"))


# As Qwen3's does, it opens only the last answer with a block of thought.
THINKING = CHATML.replace(
    "+ m['content']", "+ '<think/>' * (loop.last and m.role == 'assistant') + m['content']"
)
# As Mistral's does, it moves the system's message to the last question.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[{{ messages[0].content if loop.revindex < 3 }}"
    "{{ m.content }}]{% else %}{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (
            None,
            "System:\nS\n\nUser:\na\n\nAssistant:\n{a<|end|> $}\n\n"
            "User:\nc\n\nAssistant:\n{d$}\n\n",
        ),
        (
            CHATML,
            "[system]\nS$\n[user]\na$\n[assistant]\n{a<|end|>$}\n[user]\nc$\n[assistant]\n{d$}\n",
        ),
        (
            THINKING,
            "[system]\nS$\n[user]\na$\n[assistant]\n{a<|end|>$}\n"
            "[user]\nc$\n[assistant]\n{<think/>d$}\n",
        ),
        (MOVING, "[a]{a<|end|> $}[Sc]{d$}"),
    ],
    ids=["default", "chatml", "thinking", "moving"],
)
def test_the_answers_and_their_end_tokens_are_scored(tmp_path, source, wanted):
    template = template_of(source, tmp_path) if source else ChatTemplate(BYTES)
    texts = zip(
        ["system", *["user", "assistant"] * 2], ["S", "a", "a<|end|> ", "c", "d"], strict=True
    )
    messages = [Message(role, text, role == "assistant") for role, text in texts]
    piece = Piece("", messages=tuple(messages))
    assert shown(*ChatEncoder(template).encode(piece, Notes())) == wanted
    assert template.stop == [255]


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[1] }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{% include 't.jinja' %}",
        "{{ messages.pop() }}",
        "{{ 'a' * 10 ** 12 }}",
        "{% for %}",
    ],
)
def test_a_template_stays_in_its_sandbox(tmp_path, source):
    with pytest.raises(UsageError, match="does not work"):
        template_of(source, tmp_path)


def corpus_of(tmp_path, rows, seq_len, **options):
    write_lines(path := tmp_path / "a.jsonl", rows)
    return helpers.corpus_of(seq_len, path=str(path), cache_dir=str(tmp_path / "cache"), **options)


def documents(rows):
    for row in rows:
        real = row[row & flags.EMPTY == 0]
        starts = [n for n, entry in enumerate(real) if entry & flags.FIRST]
        for start, stop in itertools.pairwise([*starts, len(real)]):
            part = real[start:stop]
            yield shown((part & flags.ID).tolist(), part & flags.UNSCORED == 0)


def test_an_epoch_holds_each_conversation_once_and_whole(tmp_path, notices):
    pairs = [(f"{{{{ {n} }}}}", "x" * (1 + n * 7 % 20)) for n in range(30)]
    long = [("q", "y" * 200), ("q" * 200, "z")]
    rows = [{"prompt": a, "completion": b} for a, b in long + pairs]
    corpus = corpus_of(tmp_path, rows, 100, val_fraction=0.1)
    trained = list(documents(corpus.batch(corpus.start(), corpus.size)[0]))
    held_out = [x for rows, _ in corpus.held_out_batches("data", 4, None) for x in documents(rows)]

    wanted = [f"User:\n{a}\n\nAssistant:\n{{{b}$}}" for a, b in pairs]
    assert sorted(held_out) == sorted(wanted[-len(held_out) :]) and 3 <= len(held_out) <= 5
    cut = "User:\nq\n\nAssistant:\n{" + "y" * 81 + "}"
    assert sorted(trained) == sorted([cut, *wanted[: -len(held_out)]])
    assert corpus.size < len(trained) * 0.6
    assert "1 are cut off, and 1 left out. The first are documents 1, 2." in notices[0]


def test_a_packed_text_that_is_longer_than_a_row_goes_on_in_the_next(tmp_path):
    corpus = corpus_of(
        tmp_path, [{"text": "abcdefghij"}, {"text": "k"}], 4, pack=True, val_fraction=0
    )
    found = documents(corpus.batch(corpus.start(), corpus.size)[0])
    assert sorted(found) == ["a{bcde}", "e{fghi}", "i{j$}", "k{$}"]


def test_a_templates_own_refusal_names_the_line(tmp_path):
    (tmp_path / "t").write_text(
        "{{ raise_exception('no b') if messages[0].content == 'b' }}" + CHATML
    )
    rows = [{"messages": turns(text, "x")} for text in "aab"]
    with pytest.raises(UsageError, match=r"line 3: the chat template stopped: no b"):
        corpus_of(tmp_path, rows, 64, chat_template=str(tmp_path / "t"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "é, one\r\n\r\n two\r\n".encode("utf-16")),
        ("a.jsonl", '{"Prompt": "é, one"}\n" two"\n'.encode()),
        ("a.csv", "id;prompt\n1;é, one\n2; two\n".encode("utf-8-sig")),
    ],
)
def test_a_file_of_prompts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [x.messages[0].content for x in read_prompts(tmp_path / name)] == ["é, one", " two"]
