"""The example task, which needs no download and which a CPU can learn: name the next number."""

from collections.abc import Iterator
from typing import Any

from fp8train.data.shuffle import shuffled

HELD_OUT = 0.25  # of its prompts
ANSWER_TOKENS = 6  # that are enough for it
_EVASIONS = ("I cannot count.", "Numbers never end.", "It is a number.", "Why do you ask?")


def prompts() -> Iterator[dict[str, Any]]:
    """Yield 256 prompts to continue, each with its answer."""
    for number in _numbers(256):
        yield {"prompt": f"The number after {number} is", "answer": str(number + 1)}


def pairs() -> Iterator[dict[str, Any]]:
    """Yield 640 questions, each with its right answer and with a wrong or an evasive one."""
    for number in _numbers(640):
        wrong = f"It is {number + (-9, -1, 2, 11)[number // 2 % 4]}."
        rejected = wrong if number % 2 else _EVASIONS[number // 2 % 4]
        asked = [("system", "Be brief."), ("user", f"What comes after {number}?")]
        yield {
            "prompt": [{"role": role, "content": text} for role, text in asked],
            "chosen": [{"role": "assistant", "content": f"It is {number + 1}."}],
            "rejected": [{"role": "assistant", "content": rejected}],
        }


def _numbers(count: int) -> Iterator[int]:
    return (100 + shuffled(index, 880, "example") for index in range(count))
