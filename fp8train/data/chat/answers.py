"""Finds the answers in a rendered conversation, and what the template has left out.

A conversation is rendered twice: as it is, and with a mark after each part of each answer. So the
cost is linear in its length, and the template always sees all of it, as some treat the last turn
specially.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fp8train.data.chat.messages import REASONING, function_of, with_function
from fp8train.data.chat.sandbox import Exceeded
from fp8train.data.chat.template import ANSWER, QUESTION, ChatTemplate, Turns
from fp8train.errors import UsageError

_MARK = re.compile("\ud800([0-9]+)\ud801")  # No text that has been read holds these characters.
_CALL = {"type": "function", "id": "call00001", "function": {"name": "\ue000", "arguments": {}}}
_LEFT_OUT = "in # row(s), the chat template leaves out {}"
_QUOTED = "in # row(s), the chat template quotes a call's arguments, since they are not an object"


class _AnswerPart(NamedTuple):
    """An answer's text, its reasoning or one of its calls."""

    turn: int
    called: str  # in a note
    text: str


class Rendered(NamedTuple):
    """A conversation as text, with the places of its answers."""

    text: str
    answers: list[tuple[int, int]]  # where each one that is learned starts and ends
    notes: set[str]


class AnswerFinder:
    """Finds a template's answers. It learns how they open and end from stand-in turns."""

    def __init__(self, template: ChatTemplate) -> None:
        if not template.stop:
            raise UsageError(
                f"{template.label} ends an answer with no special token, so the model could "
                "not learn to stop. Give one that does with data.chat_template."
            )
        self.template = template
        asked, answered = QUESTION["content"], ANSWER["content"]
        alone, prompted = self._probe([QUESTION]), self._probe([QUESTION], prompt=True)
        once, twice = self._probe([QUESTION, ANSWER]), self._probe([QUESTION, ANSWER] * 2)
        # The best is what a prompt ends with. But an earlier answer may open otherwise.
        openings = [
            prompted.partition(asked)[2],
            prompted[len(alone) :] * prompted.startswith(alone),
        ]
        openings += [text.partition(asked)[2].partition(answered)[0] for text in (once, twice)]
        self._openings = list(filter(None, dict.fromkeys(openings)))

        specials = template.special.pattern.findall
        calling = self._probe([QUESTION, ANSWER | {"content": "", "tool_calls": [_CALL]}])
        after_call = specials(calling.rpartition("\ue000")[2]) * (calling.count("\ue000") > 2)
        ends = [template.end, *specials(twice.partition(answered)[2].partition(asked)[0])[:1]]
        ends += after_call[-1:] * (template.end not in after_call)
        self._end = re.compile(f"(?:{'|'.join(map(re.escape, ends))})(?!\ud802)")

    def render(
        self, turns: Turns, learned: Sequence[bool], variables: Mapping[str, Any]
    ) -> Rendered:
        """Render a conversation, and find the turns that are `learned`. Raises `ValueError`."""
        text = self.template.render(turns, variables)
        for blanks in (True, False):  # A template may show a blank answer in another way.
            marked, parts = _marked(turns, blanks=blanks)
            pieces = _MARK.split(self.template.render(marked, variables))
            if "".join(pieces[::2]) == text:
                break
        else:
            raise ValueError("the chat template does not show where the answers stand")
        places: dict[int, int] = {}
        at = 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            at += len(piece)
            places.setdefault(int(number), at)

        notes: set[str] = set()
        shown: dict[int, list[tuple[_AnswerPart, int]]] = {}
        for number, part in enumerate(parts):
            if number in places:
                shown.setdefault(part.turn, []).append((part, places[number]))
            elif learned[part.turn] and part.text:
                notes.add(_LEFT_OUT.format(part.called))
        answers = list(self._spans(text, turns, learned, shown, notes))
        for tool in variables.get("tools") or ():
            if not _shows(text, function_of(tool).get("name")):
                notes.add(_LEFT_OUT.format("the tools' definitions"))
        return Rendered(text, answers, notes)

    def _spans(
        self,
        text: str,
        turns: Turns,
        learned: Sequence[bool],
        shown: dict[int, list[tuple[_AnswerPart, int]]],
        notes: set[str],
    ) -> Iterator[tuple[int, int]]:
        floor, following = 0, 0  # the end of the answer before, and the turn after it
        firsts = [
            min(at - len(x.text) * text.endswith(x.text, 0, at) for x, at in parts)
            for parts in shown.values()
        ]
        for (turn, parts), first, later in zip(
            shown.items(), firsts, [*firsts[1:], len(text)], strict=False
        ):
            for other in turns[following:turn]:
                role, content = other["role"], other["content"]
                if role == "assistant" or not isinstance(content, str):
                    continue
                if role == "system":  # A template may move it.
                    present = _shows(text, content.strip())
                elif present := (found := text.find(content.strip(), floor, first)) >= 0:
                    floor = found + len(content.strip())
                if not (present or _shows(text[floor:first], content)):
                    notes.add(_LEFT_OUT.format(f"a {role} message"))
            # An answer starts just after its turn's opening.
            opened = ((text.rfind(x, floor, first + len(x) - 1), len(x)) for x in self._openings)
            start = next((at + length for at, length in opened if at >= 0), first)
            floor, following = max(at for _, at in parts), turn + 1
            if not learned[turn]:
                continue
            if not (end := self._end.search(text, floor)):
                raise ValueError(f"the chat template does not show where message {turn + 1} ends")
            stop = end.end()
            if stop > later:  # No token ends it before the next answer.
                role, content = turns[following]["role"], str(turns[following]["content"])
                # A template may put a call's result inside the assistant's turn.
                result = text.rfind(content, floor, later) if role == "tool" and content else floor
                stop = later if role == "assistant" else max(result, floor)
            yield start, stop
            own = text[min(start, first) : stop]
            if not all(_shows(own, part.text) for part, _ in parts):
                notes.add(_LEFT_OUT.format("some of an answer's text"))
            for call in turns[turn].get("tool_calls") or ():
                given = function_of(call).get("arguments")
                quoted = isinstance(given, str) and given and json.dumps(given, ensure_ascii=False)
                if quoted and quoted in own:
                    notes.add(_QUOTED)

    def _probe(self, turns: Turns, *, prompt: bool = False) -> str:
        try:
            return self.template.render(turns, prompt=prompt)
        except ValueError:
            return ""
        except Exceeded as error:
            raise self.template.refusal(error) from error


def _marked(turns: Turns, *, blanks: bool) -> tuple[Turns, list[_AnswerPart]]:
    """Put a numbered mark after each part of each answer. Return the turns and the parts."""
    parts: list[_AnswerPart] = []

    def mark(turn: int, called: str, text: str) -> str:
        parts.append(_AnswerPart(turn, called, text.strip()))
        bare = text.rstrip()  # A template may trim the text.
        return f"{bare}\ud800{len(parts) - 1}\ud801{text[len(bare) :]}"

    marked = [dict(turn) for turn in turns]
    for turn, own in enumerate(marked):
        if own["role"] != "assistant":
            continue
        before = len(parts)
        if reasoning := own.get(REASONING[0]):
            own |= dict.fromkeys(REASONING, mark(turn, "the reasoning", reasoning))
        if calls := own.get("tool_calls"):
            own["tool_calls"] = [
                with_function(call, name=mark(turn, "a tool's call", function_of(call)["name"]))
                for call in calls
            ]
        content = own.get("content") or ""
        if content.strip() or (blanks and len(parts) == before):
            own["content"] = mark(turn, "an answer's text", content)
    return marked, parts


def _shows(text: str, part: Any) -> bool:
    """Whether `text` has `part`, perhaps as JSON or with other white space."""
    if not isinstance(part, str) or part in text:
        return True
    forms = (part, json.dumps(part, ensure_ascii=False)[1:-1])
    squeezed = "".join(text.split())
    return any("".join(form.split()) in squeezed for form in forms)
