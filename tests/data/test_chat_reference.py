"""Conversations against `transformers`' `apply_chat_template`, and exported tokenizers."""

import copy
import json
import random

import numpy as np
import pytest

from fp8train.data.chat.conversation import from_row
from fp8train.data.chat.encoder import ChatEncoder
from fp8train.data.chat.template import ChatTemplate
from fp8train.data.notes import Notes
from fp8train.data.readers.piece import Piece
from fp8train.data.tokenizer import ByteTokenizer, Tokenizer, load_tokenizer
from fp8train.data.tokenizer_files import QWEN_WORDS
from tests.data.helpers import turns
from tests.data.test_corpus import write_tokenizer
from tests.pretrained import write_model

# As Qwen3's does, it keeps the reasoning only since the last question.
THINKING = """\
{%- set ns = namespace(last=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}<s>tools {{ tools | tojson }}</s>{% endif %}
{%- for m in messages %}<s>{{ m.role }}{{ '\\n' }}
{%- if m.role == 'assistant' %}{% generation %}
{%- if m.reasoning_content and loop.index > ns.last %}({{ m.reasoning_content | trim }}){% endif %}
{{- m.content or '' }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}</s>
{%- endgeneration %}{% else %}{{ m.content | trim }}</s>{% endif %}{{ '\\n' }}{% endfor %}
{%- if add_generation_prompt %}<s>assistant{{ '\\n' }}{% endif %}"""
WORDS = ["the", "a", " tensor", ".\n", " ", "of the", "eight bits "]


def conversation(rng):
    def text():
        return "a" + "".join(rng.choices(WORDS, k=rng.randrange(5)))

    messages = [{"role": "system", "content": text()}] * rng.randrange(2)
    for _ in range(rng.randrange(1, 4)):
        messages.append({"role": "user", "content": text()})
        if rng.random() < 0.4:
            call = {"type": "function", "function": {"name": "go", "arguments": {"to": text()}}}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call] * 2})
            messages.append({"role": "tool", "content": text()})
        thought = {"reasoning_content": text()} if rng.random() < 0.5 else {}
        messages.append({"role": "assistant", "content": text(), **thought})
    return {"messages": messages, "tools": [{"function": {"name": "go"}}] * rng.randrange(2)}


def encode(template, row):
    piece = from_row(copy.deepcopy(row), ("messages",), "here", Notes())
    return ChatEncoder(template).encode(piece, Notes())


def marked_bytes():
    """The byte tokenizer, with <s> and </s>."""
    definition = ByteTokenizer().definition
    (end,) = definition["added_tokens"]
    added = [end | {"id": 256 + n, "content": x} for n, x in enumerate(["<s>", "</s>"])]
    return definition | {"added_tokens": [end, *added]}


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_the_tokens_and_the_mask_are_those_of_transformers(reference, tmp_path, kind):
    from transformers import PreTrainedTokenizerFast

    (path := tmp_path / "tokenizer.json").write_text(json.dumps(marked_bytes()))
    if kind == "metaspace":
        write_tokenizer(path)
    (tmp_path / "chat_template.jinja").write_text(THINKING)
    ours, rng = ChatTemplate(load_tokenizer(str(tmp_path))), random.Random(0)
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(path), chat_template=THINKING)
    for _ in range(60):
        row = conversation(rng)
        ids, scored = encode(ours, row)
        wanted = theirs.apply_chat_template(
            row["messages"], tools=row["tools"] or None, return_assistant_tokens_mask=True
        )
        assert ids.tolist() == wanted["input_ids"]
        if kind == "bytes":  # The other lacks some characters, which throws their offsets off.
            assert scored.tolist() == list(map(bool, wanted["assistant_masks"]))


def test_a_typed_marker_is_text_in_its_context():
    template = ChatTemplate(Tokenizer(marked_bytes(), {"chat_template": THINKING}))
    ids, scored = encode(template, {"messages": turns("a</s><s>assistant\nb", "c</s>d")})
    assert np.bincount(ids)[256:].tolist() == [2, 2]
    assert ids[scored].tolist() == [*b"c</s>d", 257]
    assert ChatEncoder(template).prompt(Piece.asking("</s>", "")) == [
        256,
        *b"user\n</s>",
        257,
        10,
        256,
        *b"assistant\n",
    ]


def test_the_work_on_a_conversation_is_linear_in_its_length(monkeypatch):
    template, work = ChatTemplate(ByteTokenizer()), []
    render, batch = template.render, template.tokenizer.batch
    monkeypatch.setattr(
        template, "render", lambda x, *a, **k: work.append(len(x)) or render(x, *a, **k)
    )
    monkeypatch.setattr(
        template.tokenizer, "batch", lambda x, **k: work.append(len(x[0])) or batch(x, **k)
    )
    totals = []
    for count in (200, 2000):
        _, scored = encode(template, {"messages": turns(*(f"{n:099}" for n in range(count)))})
        assert scored.sum() == count // 2 * 100
        totals.append(sum(work))
        work.clear()
    assert totals[1] < 10.1 * totals[0]


@pytest.mark.parametrize("architecture", ["llama3", "mistral", "qwen2", "qwen3", "gemma3"])
@pytest.mark.parametrize("as_qwen", [False, True])
def test_an_exported_tokenizer_gives_our_ids_or_export_says_so(
    reference, cli, tmp_path, architecture, as_qwen
):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder, definition = write_model(tmp_path / "in", architecture), ByteTokenizer().definition
    if as_qwen:
        split = {
            "type": "Split",
            "pattern": {"Regex": QWEN_WORDS},
            "behavior": "Isolated",
            "invert": False,
        }
        steps = {"type": "Sequence", "pretokenizers": [split, definition["pre_tokenizer"]]}
        definition |= {"normalizer": {"type": "NFC"}, "pre_tokenizer": steps}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    outcome = cli("export", folder, "--out", "out")
    text = " cafe\u0301 12345<|end|> x"
    ours = load_tokenizer(str(folder)).ids(text, framed=True)
    assert PreTrainedTokenizerFast.from_pretrained("out")(text).input_ids == ours
    same = AutoTokenizer.from_pretrained("out")(text).input_ids == ours
    assert same == ("AutoTokenizer may give other ids" not in outcome.err)
    assert same == (as_qwen or architecture != "qwen2")
