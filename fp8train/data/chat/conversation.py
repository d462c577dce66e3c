"""Finds the conversation in a row: its `messages`, a question and its answer, or a preference.

Each function raises `ValueError`, with the cause and the fix. A row's names are folded, and each
field that is used is taken out of it.
"""

from typing import Any

from fp8train.data.chat.messages import (
    MEDIA,
    REASONING,
    as_objects,
    as_reasoning,
    read_message,
    read_messages,
    show,
)
from fp8train.data.notes import Notes
from fp8train.data.readers.fields import (
    MESSAGE_FIELDS,
    PREFERENCE,
    QUESTIONS,
    as_text,
    clean,
    fold,
    is_blank,
    map_text,
    parsed,
    valid,
)
from fp8train.data.readers.piece import Message, Piece

_NO_ANSWER = "skipped # row(s) with no answer to learn"
_MARKED_BAD = "skipped # row(s) whose answer is marked as bad"
_MISMARKED = "in # row(s), a turn is marked to be learned, but only the assistant's are"

# A row's verdicts on its answer, each with the value that says that it is bad.
_VERDICTS = {
    **dict.fromkeys(("label", "kto_tag", "desirable", "correct", "is_correct", "accepted"), False),
    **dict.fromkeys(("chosen", "preferred", "weight"), False),
    "rejected": True,
}
_TRUTHS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}

Row = dict[str, Any]


def from_row(row: Row, fields: tuple[str, ...], where: str, notes: Notes) -> Piece | None:
    """Return the conversation in `fields`; or None, with a note, if it teaches nothing."""
    if _is_marked_bad(row, fields):
        notes.add(_MARKED_BAD, where)
        return None
    if fields == PREFERENCE and _is_transcript(row):
        del row["rejected"]
        return Piece(clean(row.pop("chosen")))
    answer = "chosen" if fields == PREFERENCE else fields[-1]
    unanswered = len(fields) == 2 and is_blank(row.get(answer))
    if fields == PREFERENCE:
        messages = _preferred(row)
    elif len(fields) == 1:
        messages = read_messages(row.pop(fields[0], None))
    else:
        messages = _asked(row, fields[0]) + _answer(row, answer)
    # The assistant's opening messages answer nothing, so they are not scored.
    first = next((n for n, x in enumerate(messages) if x.role != "assistant"), len(messages))
    messages[:first] = [x._replace(scored=False) for x in messages[:first]]
    found = _piece(row, messages, where)
    if not any(map(_teaches, found.messages)) or unanswered:
        notes.add(_NO_ANSWER, where)
        return None
    if any(message.mismarked for message in found.messages):
        notes.add(_MISMARKED, where)
    return found


def prompt_of(row: Row, where: str) -> Piece | None:
    """Return what a row asks, without any answer at its end; or None if it has no prompt."""
    messages = _context(row, (*QUESTIONS, "text"))
    return _piece(row, messages, where) if messages else None


def _take(row: Row, *names: str) -> Any:
    return next((row.pop(name) for name in names if not is_blank(row.get(name))), None)


def _piece(row: Row, messages: list[Message], where: str) -> Piece:
    """Make a piece of the messages, with the row's system prompt and tools."""
    if media := next((name for name in MEDIA if not is_blank(parsed(row.get(name)))), None):
        raise ValueError(f'this row has "{media}", and only text can be learned. Remove the row.')
    if messages[0].role != "system" and (system := _take(row, "system", "system_prompt")):
        messages = [read_message({"role": "system", "content": system}), *messages]
    variables = parsed(_take(row, "chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise ValueError('"chat_template_kwargs" must be an object. Repair the row.')
    variables = {str(name): x for name, x in variables.items()}
    given = variables.pop("tools", None)
    if tools := as_objects(_take(row, "tools", "functions") or given, '"tools"'):
        variables["tools"] = tools
    return Piece("", messages=tuple(messages), where=where, variables=map_text(valid, variables))


def is_verdict(value: Any) -> bool:
    """Whether a value says yes or no, as JSON or a table spells that."""
    return not isinstance(value, list | dict) and fold(value) in _TRUTHS


def _is_marked_bad(row: Row, fields: tuple[str, ...]) -> bool:
    for name in sorted(_VERDICTS.keys() & row.keys() - set(fields)):
        if _TRUTHS.get(spelt := fold(row[name])) is not _VERDICTS[name]:
            continue
        if name == "label" and spelt != "false":
            raise ValueError(
                'a "label" of 0 may mark the answer as bad, or may be a class. Make it false, '
                "to skip the row, or rename the field."
            )
        return True
    return False


def are_messages(value: Any) -> bool:
    """Whether a value is a list of messages, or one as a table spells it."""
    spelt = isinstance(value, str) and value.startswith(('[{"role"', "[{'role'"))
    return isinstance(value, list) or spelt


def _asked(row: Row, name: str) -> list[Message]:
    """Read a prompt, which is text or messages, after any history."""
    value, history = row.pop(name, None), _history(_take(row, "history"))
    if are_messages(value):
        return history + [x._replace(scored=False) for x in read_messages(value)]
    if options := next((x for x in ("choices", "options") if not is_blank(row.get(x))), None):
        raise ValueError(f'its answer needs its "{options}". Write them into "{name}".')
    parts = [x for x in (value, _take(row, "input", "context")) if not is_blank(x)]
    if not parts or isinstance(value, dict):
        raise ValueError(f'"{name}" must be text, but is {show(value)}. Repair the row.')
    return [*history, Message("user", valid("\n\n".join(map(as_text, parts))))]


def _answer(row: Row, name: str) -> list[Message]:
    value = row.pop(name, None)
    if isinstance(value, dict):
        if not {"role", "from"} & set(map(fold, value)):
            raise ValueError(f'"{name}" must be text, but is {show(value)}. Repair the row.')
        messages = read_messages([value])
    elif are_messages(value) and value:
        messages = read_messages(value)
    else:
        messages = [Message("assistant", "" if is_blank(value) else valid(as_text(value)), True)]
    if not messages[-1].others and (reasoning := _take(row, *REASONING)):
        messages[-1] = messages[-1]._replace(others=as_reasoning(reasoning))
    return messages


def _context(row: Row, names: tuple[str, ...]) -> list[Message]:
    """Read the messages before a row's last answer. None of them is scored."""
    if (given := _take(row, *MESSAGE_FIELDS)) is not None:
        messages = [x._replace(scored=False) for x in read_messages(given)]
    else:
        name = next((name for name in names if not is_blank(row.get(name))), None)
        messages = _asked(row, name) if name else []
    while messages and messages[-1].role == "assistant":
        messages.pop()
    return messages


def _is_transcript(row: Row) -> bool:
    """Whether a preference is between two whole texts, with no prompt beside them."""
    prompts = (row.get(name) for name in (*MESSAGE_FIELDS, *QUESTIONS, "input"))
    text = isinstance(chosen := row["chosen"], str) and chosen.strip() and not are_messages(chosen)
    return bool(text) and all(map(is_blank, prompts))


def _preferred(row: Row) -> list[Message]:
    """Read the conversation that ends in the "chosen" answer, which alone is scored."""
    del row["rejected"]
    context, chosen = _context(row, (*QUESTIONS, "input")), _answer(row, "chosen")
    if chosen[0].role not in ("system", "user"):
        return context + chosen
    asked = max(n for n, x in enumerate(chosen) if x.role in ("system", "user"))
    return [x._replace(scored=x.scored and n > asked) for n, x in enumerate(chosen)]


def _history(value: Any) -> list[Message]:
    """Read the earlier exchanges of an Alpaca row, each a question and its answer."""
    pairs = parsed(value) or []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs
    ):
        raise ValueError('"history" must be a list of [question, answer] pairs. Repair the row.')
    return [
        Message(role, valid(text), role == "assistant")
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _teaches(message: Message) -> bool:
    acts = message.others.keys() & {"tool_calls", *REASONING}
    return message.scored and bool(acts or not is_blank(message.content))
