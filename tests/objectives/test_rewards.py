"""How reward functions are called and judged, and the one that ships."""

import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8train.config.objectives import GRPOConfig
from fp8train.data.examples import task
from fp8train.data.examples.reading import Example
from fp8train.errors import UsageError
from fp8train.rewards import exact_answer
from fp8train.training.drivers.reinforcement import advantages
from fp8train.training.rewards import Answer, Rewards
from tests.objectives.made import said

EXAMPLES = [
    Example(np.zeros(1), "Sky?", "rows, line 1", {"truth": "blue"}),
    Example(np.zeros(1), [said("user", "Sea?")], "rows, line 2", {"other": 1}),
]
ANSWERS = [Answer(example, text, [7]) for example in EXAMPLES for text in ("blue", "red")]
MINE = """
import asyncio, re, sys, time
seen = {}
def spy(**given):
    seen.update(given)
    given["log_metric"]("spied", 2)
    return [1, None, 0.5, None]
async def later(completions):
    await asyncio.sleep(0)
    return [1, 2, 3, None]
def at_sea(act):
    return lambda prompts, **_: [1 if x == "Sky?" else act() for x in prompts]
raises, exits, nan = at_sea(lambda: 1 / 0), at_sea(sys.exit), at_sea(lambda: float("nan"))
sleeps, spins = at_sea(lambda: time.sleep(99)), at_sea(lambda: re.match("(a+)+b", "a" * 99))
def miscounts(prompts): return [1 for x in prompts if x == "Sky?"]
"""


def test_functions_get_what_trl_gives_and_their_rewards_are_weighed(write):
    write("mine.py", MINE)
    settings = GRPOConfig(rewards=("mine.spy", "mine.later"), reward_weights=(2, 1))
    marks = Rewards(settings)(ANSWERS, 3, 10)
    assert marks.totals == [3, 2, 4, None]
    assert marks.figures == {"reward/spied": 2, "reward/mine.spy": 0.75, "reward/mine.later": 2}
    seen = __import__("mine").seen
    assert seen["prompts"] == ["Sky?", "Sky?", *[[said("user", "Sea?")]] * 2]
    assert seen["completions"][1:3] == ["red", [said("assistant", "blue")]]
    assert seen["truth"] == ["blue", "blue", None, None] and seen["completion_ids"] == [[7]] * 4
    assert seen["trainer_state"].global_step == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("raises", "ZeroDivisionError"),
        ("exits", "SystemExit"),
        ("nan", "gave nan"),
        ("miscounts", "2 rewards for 4 completions"),
        ("sleeps", "took longer"),
        ("spins", "took longer"),
    ],
)
def test_a_function_at_fault_is_named_with_the_prompt(write, name, cause):
    write("mine.py", MINE)
    rewards = Rewards(GRPOConfig(rewards=(f"mine.{name}",), reward_timeout=0.3))
    with pytest.raises(UsageError, match=rf"mine\.{name} .*{cause}.*Sea\?.*line 2"):
        rewards(ANSWERS, 1, 1)
    assert signal.getsignal(signal.SIGPROF) == signal.SIG_DFL


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=9), st.floats(-1e6, 1e6))
def test_advantages_are_standardized_and_an_equal_group_has_none(rewards, constant):
    mixed, equal = advantages(np.array([rewards, [constant] * len(rewards)]))
    mean = sum(rewards) / len(rewards)
    deviation = (sum((x - mean) ** 2 for x in rewards) / (len(rewards) - 1)) ** 0.5
    np.testing.assert_allclose(mixed, [(x - mean) / (deviation + 1e-4) for x in rewards], atol=1e-6)
    assert not equal.any()


@pytest.mark.parametrize(
    ("text", "answer", "reward"),
    [
        ("It is 3, no: 42.", "Six times seven.\n#### 42", 1),
        ("42, or 43", 42, 0),
        ("142", 42, 0),
        ("50-42", 42, 1),
        ("so -42", 42, 0),
        ("1/2", 0.5, 1),
        (r"\boxed{\frac{1}{2}} in 3 steps", r"So \boxed{\frac{1}{2}}.", 1),
        ("<answer> Paris </answer> since", "paris", 1),
        ("Not Paris", "Paris", 0),
        ("0", 0, 1),
        ("1/0 " + "9" * 5000, 9, 0),
        ("#### Result\n7", 7, 1),
        ("#### " * 2000 + "7", 7, 1),
        (r"\boxed{\frac{\sqrt{2}}{2}} so", r"\frac{\sqrt{2}}{2}", 1),
        ("nan", float("nan"), None),
        ("anything", None, None),
    ],
    ids=lambda x: str(x)[:20],
)
def test_the_exact_answer(text, answer, reward):
    assert exact_answer([text, [said("assistant", text)]], solution=[answer] * 2) == [reward] * 2


def test_the_example_task_rewards_the_next_number_alone():
    rows = list(task.prompts())
    numbers, answers = [int(x["prompt"].split()[-2]) for x in rows], [x["answer"] for x in rows]
    for step, reward in ((1, 1), (0, 0)):
        assert exact_answer([f" {n + step}." for n in numbers], answer=answers) == [reward] * 256
