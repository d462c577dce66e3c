"""The work that `prepare` does, counted; and the limits of a chat template."""

import resource
import signal
from pathlib import Path

import pytest
import tokenizers

from fp8train.data.cache import build
from fp8train.data.chat import sandbox
from fp8train.data.tokenizer import Tokenizer
from tests.data.helpers import corpus_of, turns, write_lines
from tests.data.test_inputs import INPUTS
from tests.helpers import prose
from tests.inference.test_bad_input import refused

TURNS = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
DOUBLING = (
    "{% set n = namespace(s='ab') %}{% for _ in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
)
ON_ONE_ROW = "{% if messages[0].content == 'q' %}{{ 'a'.ljust(9999999999) }}{% endif %}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ((INPUTS / "endless.jinja").read_text(), "runs for over"),
        ("{{ 'a' | center(9999999999) }}" + TURNS, "MiB of memory"),
        (DOUBLING + TURNS, "MiB of memory"),
        ("{{ 'a' * 60000 * 60 }}" + TURNS, "writes over"),
        (ON_ONE_ROW + TURNS, "a.jsonl, line 1: the chat template takes over"),
    ],
)
def test_a_template_has_limits(cli, monkeypatch, source, cause):
    monkeypatch.setattr(sandbox, "SECONDS", (0.3 if "runs" in cause else 30, 0))
    write_lines("a.jsonl", [{"messages": turns("q", "a")}])
    Path("t.jinja").write_text(source)
    before = resource.getrlimit(resource.RLIMIT_AS)
    refused(cli("prepare", "data.path=a.jsonl", "data.chat_template=t.jinja"), cause)
    assert resource.getrlimit(resource.RLIMIT_AS) == before
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


@pytest.mark.parametrize("blank", ["", "\n \n"])
def test_empty_files_that_sort_first_take_few_rounds(cli, monkeypatch, blank):
    Path("data").mkdir()
    for number in range(300):
        Path(f"data/{number:03}.txt").write_text(blank)
    Path("data/z.txt").write_text(prose(900))
    rounds, planner = [], build.next_assignments
    monkeypatch.setattr(
        build, "next_assignments", lambda *given: rounds.append(1) or planner(*given)
    )
    assert len(corpus_of(path="data", max_tokens=500, workers=1).parts["data"].cache) == 500
    assert len(rounds) < 16


def test_an_unknown_character_leaves_a_chats_work_linear(cli, monkeypatch):
    vocab = {token: n for n, token in enumerate(["<unk>", "</s>", "q", "a"])}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="<unk>"))
    made.add_special_tokens(["<unk>", "</s>"])
    made.save("tokenizer.json")
    seen, batch = [], Tokenizer.batch

    def counting(self, texts, **how):
        seen.extend(map(len, texts))
        return batch(self, texts, **how)

    monkeypatch.setattr(Tokenizer, "batch", counting)
    write_lines("a.jsonl", [{"messages": turns(*["q?" * 40, "a"] * 200)}])
    corpus = corpus_of(2**15, path="a.jsonl", tokenizer="tokenizer.json", val_fraction=0, workers=1)
    assert sum(seen) < 4 * max(seen) and corpus.size == 1
