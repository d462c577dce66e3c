"""Reward functions for `objective.rewards`. Each is called as TRL calls one."""

import re
from fractions import Fraction
from typing import Any

_NUMBER = r"(?:(?<![\w.])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/\d+)?"
_BRACED = r"(?:[^{}]|\{%s\})*"
_MARKED = re.compile(
    r"<answer>((?:(?!<answer>).)*?)</answer>|####([^\n#]*)\s*\Z|\\boxed\{(%s)\}"
    % (_BRACED % (_BRACED % (_BRACED % "[^{}]*"))),
    re.S,
)
_DIGITS = 1000  # Python refuses to convert many more.


def exact_answer(completions: list[Any], **fields: Any) -> list[float | None]:
    r"""Give 1 to a completion whose final answer equals its row's "answer" or "solution", else 0.

    The final answer is the last one in `\boxed{}`, in `<answer>` tags, or after `####` on the last
    line; or else the whole text. If a number is wanted, the last one in that counts, by its
    value. A row with no answer gets None. Nothing is executed.

    >>> exact_answer(["So 1,200.0 it is.", r"\boxed{7} or 8", "8"], answer=["#### 1200", 7, "7"])
    [1.0, 1.0, 0.0]
    """
    given = (fields.get(name) or [None] * len(completions) for name in ("answer", "solution"))
    wanted = (_spelt(first) or _spelt(second) for first, second in zip(*given, strict=True))
    texts = (x if isinstance(x, str) else x[-1]["content"] for x in completions)
    return [
        float(_matches(_final(text), _final(answer))) if answer else None
        for text, answer in zip(texts, wanted, strict=True)
    ]


exact_answer.needs_one_of = ("answer", "solution")  # type: ignore[attr-defined]


def _spelt(answer: Any) -> str:
    """Write an answer as text. A table gives a missing one as "", and pandas as NaN."""
    return "" if answer is None or answer != answer else str(answer).strip()


def _final(text: str) -> str:
    while marked := _MARKED.findall(text):
        text = "".join(marked[-1])
    return " ".join(text.split()).rstrip(".")


def _matches(text: str, wanted: str) -> bool:
    if not re.fullmatch(_NUMBER, wanted):
        return text.casefold() == wanted.casefold()
    numbers = re.findall(_NUMBER, text)
    return bool(numbers) and _value(numbers[-1]) == _value(wanted)


def _value(number: str) -> Fraction | str:
    top, _, bottom = number.replace(",", "").partition("/")
    if len(number) > _DIGITS or (bottom and not int(bottom)):
        return number
    return Fraction(top) / int(bottom or 1)
