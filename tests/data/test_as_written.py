"""What a row says is trained on, or the user is told. Seen through `prepare --show`."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet
import pytest

from fp8train.data.tokenizer import ByteTokenizer
from tests.data.helpers import corpus_of, show, shown, tokens, turns, write_lines
from tests.helpers import ROOT
from tests.inference.test_bad_input import refused
from tests.pretrained import CHATML

INPUTS = ROOT / "tests/fixtures/inputs"
SKY = "User:\nSky?\n\nAssistant:\n"
WEATHER = (
    '{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", '
    '"properties": {"city": {"type": "string"}}}}}'
)
RIGHT = {
    "system.jsonl": [
        f"System:\nAnswer in French.\n\n{SKY}{{Bleu.$}}",
        f"System:\nAnswer in German.\n\n{SKY}{{Blau.$}}",
    ],
    "reasoning.jsonl": [SKY + "{<think>\nThink hard.\n</think>\nBlue.$}"],
    "tools.jsonl": [
        f"Tools:\n{WEATHER}\n\nUser:\nRain in Oslo?\n\nAssistant:\n"
        '{<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>$}'
        "\n\nTool:\ndry\n\nAssistant:\n{No.$}"
    ],
    "alpaca.jsonl": [
        "User:\nAdd two and two\n\nAssistant:\n{4$}",
        "User:\nName a red fruit\n\nAssistant:\n{Cherry$}",
    ],
    "pandas_messages.csv": [SKY + "{Blue.$}"],
    "header.csv": ["{Hello there world$}", "{print(1 + 1)$}", "{Good night all$}"],
    "dialogue.tsv": [
        *('{"I cannot come today.$}', "{The road is closed.$}"),
        *('{I will come tomorrow."$}', "{She hung up.$}"),
    ],
    "mixed.jsonl": ["O{ne plain document.$}", SKY + "{Blue.$}", "A{nother plain document.$}"],
    "train.jsonl-00000-of-00002": ["{One plain document.$}", "{Two plain documents.$}"],
    "folder": ["{def add(a, b): return a + b$}", "{You may copy this work.$}"],
}


@pytest.mark.parametrize("name", RIGHT)
def test_each_input_gives_its_documents(cli, name):
    outcome = cli("prepare", f"data.path={INPUTS / name}", "--show", 9, "--json")
    documents = [shown(x["tokens"], x["scored"]) for x in json.loads(outcome.out)["documents"]]
    assert (documents, outcome.code, outcome.err) == (RIGHT[name], 0, "")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "cause"), [("images.jsonl", '"images"'), ("no_header.csv", "not a header")]
)
def test_or_is_refused_by_line(cli, name, cause):
    refused(cli("prepare", f"data.path={INPUTS / name}"), f"{name}, line 1", cause)


def test_a_caption_is_learned_without_its_image_only_on_request(cli):
    rows = [{"text": "a", "image_url": "a.png", "images": "[]"}, {"text": "b", "image": "b.png"}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    refused(cli("prepare", "data.path=a.jsonl"), "a.jsonl, line 2", '"image"')
    assert cli("prepare", "data.path=a.jsonl", "data.text_field=text", "--show", 2).code == 0


@pytest.mark.parametrize("name", ["system.jsonl", "tools.jsonl", "reasoning.jsonl"])
@pytest.mark.parametrize("form", ["parquet", "csv", "json"])
def test_every_format_of_rows_keeps_every_field(cli, name, form):
    rows = [json.loads(line) for line in (INPUTS / name).read_text().splitlines()]
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    elif form == "csv":
        pd.DataFrame(rows).to_csv("a.csv")
    else:
        pd.DataFrame(rows).to_json("a.json")
    assert show(f"a.{form}") == (RIGHT[name], "")


def test_alpacas_input_and_history(cli):
    row = {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Hi", "Ho"]]}
    write_lines("a.jsonl", [row | {"system": "S"}, row | {"output": ""}])
    documents, notices = show("a.jsonl")
    assert documents == [
        "System:\nS\n\nUser:\nHi\n\nAssistant:\n{Ho$}\n\nUser:\nAdd\n\n1 2\n\nAssistant:\n{3$}"
    ]
    assert notices == "skipped 1 row with no answer to learn: a.jsonl, line 2\n"


def test_sharegpts_calls_and_results(cli):
    said = {"human": "a", "function_call": '{"name": "f", "arguments": {}}', "observation": "b"}
    chat = [{"from": who, "value": text} for who, text in (said | {"gpt": "c"}).items()]
    write_lines("a.jsonl", [{"conversations": chat, "tools": '[{"name": "f"}]'}])
    assert show("a.jsonl")[0] == [
        'Tools:\n{"name": "f"}\n\nUser:\na\n\nAssistant:\n'
        '{<tool_call>{"name": "f", "arguments": {}}</tool_call>$}\n\nTool:\nb\n\nAssistant:\n{c$}'
    ]


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"train": False}, {"loss_mask": 0}, {"loss": False}, {"masked": True}]
)
def test_a_turn_that_is_marked_is_not_scored(cli, mark):
    messages = turns(*"abcd")
    messages[1] |= mark
    write_lines("a.jsonl", [{"messages": messages}])
    wanted = "User:\na\n\nAssistant:\nb$\n\nUser:\nc\n\nAssistant:\n{d$}"
    assert show("a.jsonl") == ([wanted], "")


def test_a_question_that_is_marked_to_be_learned_gets_a_notice(cli):
    question, answer = turns("a", "b")
    write_lines("a.jsonl", [{"messages": [question | {"weight": n}, answer]} for n in (0, 1)])
    documents, notices = show("a.jsonl")
    assert documents == ["User:\na\n\nAssistant:\n{b$}"] * 2
    assert notices.startswith("in 1 row, a turn is marked") and notices.endswith("line 2\n")


def test_fields_that_carry_meaning_are_counted_and_others_are_not(cli):
    plain = {"messages": turns("Why so?", "b"), "id": 3, "source": "some web page", "split": "x"}
    rows = [plain | {"prompt": "Why so?"}, plain | {"rejected": "c"}, plain | {"hint": "Look up."}]
    write_lines("a.jsonl", [*rows, rows[1], {"text": "t", "title": "A title", "response": "r"}])
    assert show("a.jsonl")[1].splitlines() == [
        'in 2 rows, the field "rejected" is not used: a.jsonl, line 2; a.jsonl, line 4',
        'in 1 row, the field "hint" is not used: a.jsonl, line 3',
        'in 1 row, the field "response" is not used: a.jsonl, line 5',
    ]


def test_what_a_template_leaves_out_is_counted_at_every_start(cli):
    Path("t.jinja").write_text(CHATML.replace("| trim", "| replace('x', '')"))
    rows = [(INPUTS / name).read_text() for name in ("reasoning.jsonl", "tools.jsonl")]
    thought = json.dumps({"messages": turns("a", "xb")})
    Path("a.jsonl").write_text(rows[0] * 7 + rows[1].replace("null", '""') + thought)
    settings = ["data.path=a.jsonl", "data.chat_template=t.jinja"]
    built, again = (cli("prepare", *settings, "--json") for _ in range(2))
    assert built.err == again.err and "a.jsonl, line 5; and 2 more" in built.err
    assert [x["note"] for x in json.loads(again.out)["sources"][0]["notes"]] == [
        "in 7 rows, the chat template leaves out the reasoning",
        "in 1 row, the chat template leaves out a tool's call",
        "in 1 row, the chat template leaves out the tools' definitions",
        "in 1 row, the chat template leaves out some of an answer's text",
    ]
    # A call that is left out must not teach the model to answer with nothing.
    documents, _ = show("a.jsonl", chat_template="t.jinja")
    assert "[assistant]\n$\n[tool]\ndry$\n[assistant]\n{No.$}" in documents[7]


def test_a_template_gets_calls_in_the_form_that_it_takes(cli):
    calls = (
        "{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    )
    Path("t.jinja").write_text(
        "{% for m in messages %}{{ m.content + '' }}" + calls + "<|end|>{% endfor %}"
    )
    documents, _ = show(INPUTS / "tools.jsonl", chat_template="t.jinja")
    assert documents == ['Rain in Oslo?${weather{"city": "Oslo"}$}dry${No.$}']


def test_no_other_turn_is_scored_where_no_token_ends_an_answer(cli):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}(){% endfor %}"
    turn = "{{ m.role[0] }}:{{ m.content or '' }}" + calls + ";"
    Path("t.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}<|end|>")
    chat = json.dumps({"messages": turns("1", "2", "3", "4")})
    Path("a.jsonl").write_text((INPUTS / "tools.jsonl").read_text() + chat)
    assert show("a.jsonl", chat_template="t.jinja")[0] == [
        "u:Rain in Oslo?;a:{weather();t:}dry;a:{No.;$}",
        "u:1;a:{2};u:3;a:{4;$}",
    ]


@pytest.mark.parametrize(
    ("setting", "wanted"),
    [
        (None, ["a{$b$}", "User:\nc<|end|>d\n\nAssistant:\n{e<|end|>$}"]),
        ("text", ["a{<|end|>b<|end|>\n$}", "User:\nc<|end|>d\n\nAssistant:\n{e<|end|>$}"]),
        ("tokens", ["a{$b$}", "User:\nc$d\n\nAssistant:\n{e$}"]),
    ],
)
def test_what_a_special_tokens_text_means(cli, setting, wanted):
    rows = [{"text": "a<|end|>b<|end|>\n"}, {"messages": turns("c<|end|>d", "e<|end|>")}]
    write_lines("a.jsonl", rows)
    assert show("a.jsonl", special_tokens=setting)[0] == wanted


def test_a_start_or_an_end_token_is_never_doubled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    definition = ByteTokenizer().definition
    definition["added_tokens"].append(definition["added_tokens"][0] | {"id": 256, "content": "<s>"})
    start, text = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    definition["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}},
    }
    Path("tokenizer.json").write_text(json.dumps(definition))
    Path("tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    write_lines("a.jsonl", [{"text": x} for x in ("a", "<s>a", "a<|end|>", "<s>a<|end|>")])
    assert tokens(corpus_of(2, path="a.jsonl", tokenizer=".")) == [256, 97, 255] * 4


def test_show_on_the_console(cli):
    write_lines("a.jsonl", [{"messages": turns("\x1b[2J", "b" * 30)}] * 3)
    shutil.copy("a.jsonl", "b.jsonl")
    sources = ["data.sources.x.path=a.jsonl", "data.sources.y.path=b.jsonl", "seq_len=32"]
    out = cli("prepare", *sources, "--show", 2).out
    assert out.count("== ") == 4 and "\x1b" not in out
    assert (
        "== y, document 2: 54 tokens, 31 scored; cut off after 33, unless you raise seq_len\n"
        f"User:\n\\x1b[2J\n\nAssistant:\n\u27e6{'b' * 30}<|end|>\u27e7\n"
    ) in out
    refused(cli("prepare", "--show", 0), "--show")
