"""Turns a conversation into its tokens, and a mask of those that are learned."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fp8train.data.chat.answers import AnswerFinder, Rendered
from fp8train.data.chat.messages import function_of, with_function
from fp8train.data.chat.sandbox import Exceeded
from fp8train.data.chat.special_text import has_escaped_token, protected
from fp8train.data.chat.template import ChatTemplate, Turns
from fp8train.data.notes import Notes
from fp8train.data.readers.fields import as_text, map_text, parsed
from fp8train.data.readers.piece import Piece
from fp8train.errors import UsageError

_AS_TEXT = "in # row(s), a special token's text is read as text (data.special_tokens changes that)"
_NO_GREETING = "in # row(s), the chat template takes no opening greeting, so that is left out"


class ChatEncoder:
    """Encodes conversations with a template. With `literal`, no message holds a special token."""

    def __init__(self, template: ChatTemplate, *, literal: bool = True) -> None:
        self.template, self._literal = template, literal
        self._finders: dict[bool, AnswerFinder] = {}

    def encode(self, piece: Piece, notes: Notes) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens, and which of them are scored: the answers, and what ends each."""
        if (tools := "tools" in piece.variables) not in self._finders:
            template = self.template.for_tools() if tools else self.template
            self._finders[tools] = AnswerFinder(template)
        finder = self._finders[tools]
        special = finder.template.special
        learned = [message.scored for message in piece.messages]
        try:
            turns, variables = self._escaped(piece, special.escape if self._literal else protected)
            text, spans, said = _render(finder, turns, learned, variables)
        except (ValueError, RecursionError, Exceeded) as error:
            raise UsageError(f"{piece.where}: {error}. Repair or remove the row.") from error
        for phrase in sorted(said) + [_AS_TEXT] * has_escaped_token(text):
            notes.add(phrase, piece.where)

        ids = special.ids(text)
        places = special.places(text, ids, [cut for span in spans for cut in span])
        scored = np.zeros(len(ids), bool)
        for start, stop in zip(places[::2], places[1::2], strict=True):
            scored[start:stop] = True
        return ids, scored

    def prompt(self, piece: Piece) -> list[int]:
        """Return the tokens of a conversation, up to where its next answer starts."""
        template = self.template.for_tools() if "tools" in piece.variables else self.template
        try:
            text = template.render(*self._escaped(piece, template.special.escape), prompt=True)
        except (ValueError, RecursionError, Exceeded) as error:
            raise UsageError(f"{piece.where}: {error}. Change the prompt.") from error
        return template.special.ids(text).tolist()

    def _escaped(self, piece: Piece, escape: Callable[[str], str]) -> tuple[Turns, dict[str, Any]]:
        """Return a piece's turns and variables for the template, with all their text escaped."""
        turns, tokenizer, end = list[dict[str, Any]](), self.template.tokenizer, self.template.end
        for message in piece.messages:
            content = message.content
            if not self._literal and isinstance(content, str):  # The template adds these itself.
                if not turns:
                    content = content.removeprefix(tokenizer.spelling(tokenizer.start))
                if content.rstrip().endswith(end):
                    content = content.rstrip().removesuffix(end)
            turns.append({"role": message.role, "content": content, **message.others})
        return map_text(escape, turns), map_text(escape, dict(piece.variables))


def _render(finder: AnswerFinder, turns: Turns, learned: list[bool], variables: Any) -> Rendered:
    """Render the turns as they are written; or, if the template stops, in a form that it takes."""
    try:
        found = finder.render(turns, learned, variables)
    except ValueError:
        for spelling in (parsed, as_text):
            with contextlib.suppress(ValueError):
                return finder.render([_respelt(x, spelling) for x in turns], learned, variables)
        first = int(turns[0]["role"] == "system")
        if first == len(turns) or turns[first]["role"] != "assistant" or learned[first]:
            raise
        kept = [n for n in range(len(turns)) if n != first]  # It takes no opening greeting.
        found = _render(finder, [turns[n] for n in kept], [learned[n] for n in kept], variables)
        return found._replace(notes=found.notes | {_NO_GREETING})
    given = (function_of(x).get("arguments") for turn in turns for x in turn.get("tool_calls", ()))
    if any(x and isinstance(x, dict) and str(x) in found.text for x in given):  # as Python prints
        return finder.render([_respelt(x, as_text) for x in turns], learned, variables)
    return found


def _respelt(turn: Mapping[str, Any], spelling: Callable[[Any], Any]) -> dict[str, Any]:
    """Copy a turn, with text as its content and its calls' arguments in another spelling."""

    def respelt(call: dict[str, Any]) -> dict[str, Any]:
        return with_function(call, arguments=spelling(function_of(call).get("arguments") or {}))

    calls = {"tool_calls": list(map(respelt, turn["tool_calls"]))} if "tool_calls" in turn else {}
    return {**turn, "content": as_text(turn["content"] or ""), **calls}
