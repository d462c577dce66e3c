"""Reads prompts to sample from, each with the fields that its reward functions get."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fp8train.data import flags
from fp8train.data.chat import conversation
from fp8train.data.chat.messages import read_messages
from fp8train.data.examples import task
from fp8train.data.examples.reading import Example, ExampleReader
from fp8train.data.notes import Notes
from fp8train.data.readers.fields import MESSAGE_FIELDS, QUESTIONS, clean, fold, is_blank

_NO_PROMPT = "skipped # row(s) with no prompt"


class PromptReader(ExampleReader):
    """Reads rows with a "prompt". A string is continued as it is, and messages are answered."""

    objective, noun, needs = "grpo", "prompt", 'a "prompt"'
    unanswered = True
    # Under a phrase for each need of the rewards: the fields, any one of which meets it.
    required: Mapping[str, tuple[str, ...]] = {}

    def example_task(self) -> Iterable[dict[str, Any]]:
        return task.prompts()

    def example(self, row: dict[str, Any], where: str, notes: Notes) -> Example | None:
        named, names = {fold(name): x for name, x in row.items()}, ("prompt", *MESSAGE_FIELDS)
        given = [name for name in (*names, *QUESTIONS) if name in named]
        if not given:
            raise self.wrong_kind(row)
        fields = {
            own: x
            for name, x in row.items()
            if (own := str(name).strip()) and fold(own) != "prompt"
        }
        for purpose, options in self.required.items():
            fields |= {x: named[fold(x)] for x in options if x not in fields and fold(x) in named}
            if fields.keys().isdisjoint(options):
                raise self.wrong_kind(row, purpose)
        if not (field := next((name for name in given if not is_blank(named[name])), None)):
            notes.add(_NO_PROMPT, where)
            return None
        prompt = named[field]
        if field == "prompt" and isinstance(prompt, str) and not conversation.are_messages(prompt):
            ids = self.text_ids(prompt := clean(prompt))
        else:
            others = {name: x for name, x in named.items() if name not in given}
            if not (piece := conversation.prompt_of(others | {field: prompt}, where)):
                notes.add(_NO_PROMPT, where)
                return None
            assert self.encoder.chat
            self.chatted, ids = True, self.encoder.chat.prompt(piece)
            messages = list(piece.messages)
            last = read_messages(prompt)[-1] if field == "prompt" else messages[-1]
            if last.role == "assistant" and last.content:  # It is the start of each answer.
                ids += self.tokenizer.batch([last.content], literal=True)[0].tolist()
                messages.append(last)
            prompt = [{"role": x.role, "content": x.content, **x.others} for x in messages]
        entries = np.array(ids, np.int32) | flags.UNSCORED
        entries[0] |= flags.FIRST
        return Example(entries, prompt, where, fields)
