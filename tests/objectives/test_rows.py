"""What DPO and GRPO make of users' rows, and which rows they refuse. Nothing here compiles."""

import json
from pathlib import Path

import numpy as np
import pytest

from fp8train.data import flags
from fp8train.runs.settings import load_config
from fp8train.training.inputs import open_data
from tests.objectives.made import PAIRS, PROMPTS, REWARD, WORDS, said, swap_two_tokens
from tests.pretrained import write_model

ASKED, BLUE, RED = said("user", "Sky?"), said("assistant", "Blue."), said("assistant", "Red.")
CHAT = "User:\nSky?"


def shown(cli, *settings):
    outcome = cli("prepare", *settings, "--show", 9, "--json")
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)["documents"]


def scored(document):
    return bytes(x for x, own in zip(document["tokens"], document["scored"], strict=True) if own)


@pytest.mark.parametrize(
    ("row", "start"),
    [
        ({"prompt": "Sky? ", "chosen": "Blue.", "rejected": "Red."}, "Sky? Blue."),
        ({"chosen": "Sky? Blue.", "rejected": "Sky? Red."}, "Sky? Blue."),
        ({"prompt": [ASKED], "chosen": [BLUE], "rejected": [RED]}, CHAT),
        ({"chosen": [ASKED, BLUE], "rejected": [ASKED, RED]}, CHAT),
        ({"prompt": "Sky?", "chosen": [ASKED, BLUE], "rejected": [ASKED, RED], "score": 3}, CHAT),
        ({"Question": "Sky?", "Chosen": "Blue.", "Rejected": "Red."}, CHAT),
    ],
)
def test_each_form_of_a_preference_scores_where_its_answers_differ(cli, write, row, start):
    chosen, rejected = shown(cli, "objective=dpo", f"data.path={write('rows.jsonl', [row])}")
    assert chosen["text"].startswith(start)
    assert (scored(chosen), scored(rejected)) == (b"Blue.\xff", b"Red.\xff")


def test_a_string_is_continued_and_messages_go_through_the_template(cli, write):
    rows = [{"prompt": "Sky?", "answer": 1}, {"prompt": [ASKED], "answer": 2}]
    rows += [{"question": "Sky?", " Answer": 3}, {"messages": [ASKED, BLUE], "answer": 4}]
    found = shown(cli, "objective=grpo", f"data.path={write('rows.jsonl', rows)}")
    assert found[0]["text"] == "Sky?" and not any(map(scored, found))
    assert len({x["text"] for x in found[1:]}) == 1 and found[1]["text"].startswith(CHAT)
    assert [x["fields"]["answer"] for x in found] == ["1", "2", "3", "4"]
    write("rows.jsonl", [{"prompt": [ASKED, said("assistant", "It is")], "answer": 5}])
    assert (
        shown(cli, "objective=grpo", "data.path=rows.jsonl")[0]["text"]
        == f"{found[1]['text']}It is"
    )


@pytest.mark.parametrize(
    ("objective", "row", "cause"),
    [
        ("dpo", {"messages": [ASKED, BLUE]}, "objective=next_token"),
        ("dpo", {"prompt": "Sky?", "completion": "Blue.", "label": True}, "objective=next_token"),
        ("dpo", {"prompt": [ASKED]}, "objective=grpo"),
        ("dpo", {"prompt": "Sky?", "chosen": "a", "rejected": "a"}, "answers are the same"),
        ("grpo", {"text": "Some words."}, "objective=next_token"),
        ("grpo", PAIRS[0], "objective=dpo"),
        ("grpo", {"prompt": "Sky?"}, '"answer" or "solution"'),
        ("distill", {"prompt": "What is the sky?", "truth": "Blue"}, "objective=grpo"),
        ("next_token", {"prompt": "What is the sky?", "truth": "Blue"}, "objective=grpo"),
    ],
)
def test_rows_of_the_wrong_kind_name_the_objective_that_fits(cli, write, objective, row, cause):
    settings = [f"objective={objective}", f"data.path={write('rows.jsonl', [row] * 2)}"]
    outcome = cli("train", *settings, f"model.pretrained={write_model(Path('model'))}")
    assert outcome.code == 2 and cause in outcome.err and "rows.jsonl" in outcome.err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("objective=grpo batch_size=12", "multiple of 8"),
        ("objective=grpo seq_len=16 objective.max_tokens=32", "no room"),
        ("objective=grpo seq_len=8", "Raise seq_len"),
        ("objective=grpo objective.rewards=[mine.absent]", "mine has no function absent"),
        ("objective=grpo objective.rewards=[absent.f]", "cannot be imported"),
        ("objective=grpo objective.reward_weights=[1,2]", "one weight for each"),
        ("objective=dpo precision=scalify", "does not work under scalify"),
        ("objective=dpo data.path=mine.py", "plain text"),
        ("objective=distill", "has no teacher"),
        ("objective=distill objective.teacher=other", "another tokenizer"),
        ("objective=distill objective.teacher=short data.path=mine.py", "Pass seq_len=64"),
    ],
)
def test_settings_that_cannot_work_are_refused(cli, write, tmp_path, settings, cause):
    write("mine.py", "x = 1\n" * 999)
    write_model(tmp_path / "short")
    swap_two_tokens(write_model(tmp_path / "other"))
    outcome = cli("train", "mesh=1x1", *settings.split())
    assert outcome.code == 2 and cause in outcome.err
    assert not (tmp_path / "runs").exists()


def test_no_prompt_is_both_trained_on_and_held_out_and_an_epoch_has_each_pair_once(write):
    rows = [x | {"rejected": f" {n}"} for n in range(3) for x in PAIRS]
    settings = ["objective=dpo", "seq_len=48", "data.val_fraction=0.25"]
    data = open_data(load_config([*settings, f"data.path={write('rows.jsonl', rows)}"]))[1]
    assert {x.prompt for row in data.held_out["data"].rows for x in row} == {
        f"{x}:" for x in WORDS[9:]
    }
    drawn = [x for n in data.batch(data.start(), data.size)[0] for x in data.rows[n]]
    assert len({x.digest for x in drawn}) == len(drawn) == 27 > data.size
    assert {x.prompt for x in drawn} == {f"{x}:" for x in WORDS[:9]}


def test_a_batch_has_whole_groups_and_rows_hold_the_longest_answer(write):
    settings = ["objective=grpo", REWARD, "objective.group=4", "objective.max_tokens=20"]
    config, data = open_data(load_config([*settings, f"data.path={write('rows.jsonl', PROMPTS)}"]))
    numbers = data.batch(data.start(), 16)[0].reshape(4, 4)
    assert (numbers == numbers[:, :1]).all() and len(np.unique(numbers)) == 4
    assert config.seq_len == 32 and data.size == 11 * 4


def test_each_named_set_is_held_out_by_itself_and_is_not_trained_on(write):
    rows = [{"prompt": x, "completion": f"{x}!"} for x in WORDS]
    for name, own in (("all", rows), ("a", rows[:1]), ("b", rows[1:3])):
        write(f"{name}.jsonl", own)
    settings = ["data.path=all.jsonl", "data.val_path={first:a.jsonl,second:b.jsonl}"]
    data = open_data(load_config(settings))[1]

    def documents(rows):
        return sum(int((x & (flags.FIRST | flags.EMPTY) == flags.FIRST).sum()) for x in rows)

    held_out = {label: documents(x.sample(None, 128)) for label, x in data.held_out.items()}
    assert held_out == {"first": 1, "second": 2}
    assert documents(data.batch(data.start(), data.size)[0]) == 9
