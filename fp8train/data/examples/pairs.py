"""Reads preference pairs. A pair is two documents: the chosen one, and then the rejected one."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fp8train.data import flags
from fp8train.data.chat import conversation
from fp8train.data.examples import task
from fp8train.data.examples.reading import Example, ExampleReader
from fp8train.data.notes import Notes
from fp8train.data.readers.fields import (
    MESSAGE_FIELDS,
    PREFERENCE,
    QUESTIONS,
    clean,
    fold,
    is_blank,
)

_NO_CHOICE = "skipped # row(s) whose two answers are the same"
_ONE_ANSWER = "skipped # row(s) that lack one of their two answers"
# Beside these, a pair of strings is a conversation, and no text to continue.
_OF_A_CHAT = {*MESSAGE_FIELDS, *QUESTIONS[1:], "input", "system", "system_prompt", "history"}

_Side = tuple[np.ndarray, np.ndarray]
"""A document's tokens, and which of them are its answer's."""


class PairReader(ExampleReader):
    """Reads rows with "chosen", "rejected" and maybe "prompt", as strings or as messages."""

    objective, noun, needs = "dpo", "pair", '"chosen" and "rejected"'

    def example_task(self) -> Iterable[dict[str, Any]]:
        return task.pairs()

    def example(self, row: dict[str, Any], where: str, notes: Notes) -> Example | None:
        named = {fold(name): x for name, x in row.items()}
        answers: list[Any] = [named.get(name, False) for name in PREFERENCE]
        if any(isinstance(x, bool) for x in answers):  # It is missing, or judges one answer.
            raise self.wrong_kind({k: x for k, x in row.items() if not isinstance(x, bool)})
        if any(map(is_blank, answers)):
            notes.add(_ONE_ANSWER, where)
            return None
        prompt = "" if is_blank(named.get("prompt")) else named["prompt"]
        texts = all(
            isinstance(x, str) and not conversation.are_messages(x) for x in (prompt, *answers)
        )
        if texts and all(is_blank(named.get(name)) for name in _OF_A_CHAT):
            sides = [self._continued(clean(prompt + answer)) for answer in answers]
            prompt = prompt or answers[0][: _shared(*answers)]
        else:
            rows = (named | {"chosen": x, "rejected": None} for x in answers)
            pieces = [conversation.from_row(own, PREFERENCE, where, Notes()) for own in rows]
            if not (pieces[0] and pieces[1]):
                notes.add(_ONE_ANSWER, where)
                return None
            self.chatted = True
            sides = [self.encoder.conversation(piece, notes) for piece in pieces if piece]
            prompt = [x.content for x in pieces[0].messages if not x.scored]
        # What both start with cancels in the loss and in its gradient, but its rounding would not.
        shared = max(_shared(*(ids.tolist() for ids, _ in sides)), 1)
        if not any(scored[shared:].any() for _, scored in sides):
            notes.add(_NO_CHOICE, where)
            return None
        return Example(np.concatenate([_flagged(*side, shared) for side in sides]), prompt, where)

    def _continued(self, text: str) -> _Side:
        ids, end = self.text_ids(text), self.tokenizer.end
        ids += [] if ids[-1:] == end else end
        return np.array(ids), np.ones(len(ids), bool)


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Count the items with which both start."""
    differ = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differ, min(len(first), len(second)))


def _flagged(ids: np.ndarray, scored: np.ndarray, shared: int) -> np.ndarray:
    entries = ids.astype(np.int32)
    entries[~scored | (np.arange(len(ids)) < shared)] |= flags.UNSCORED
    entries[0] |= flags.FIRST
    return entries
