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

NO_ANSWER = "skipped # row(s) with no answer to learn"
MARKED_BAD = "skipped # row(s) whose answer is marked as bad"

# A row's verdicts on its answer, each with the value that says that it is bad.
_VERDICTS = {
    **dict.fromkeys(("label", "kto_tag", "desirable", "correct", "is_correct", "accepted"), False),
    **dict.fromkeys(("chosen", "preferred", "weight"), False),
    "rejected": True,
}
_TRUTHS = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}

Row = dict[str, Any]


def from_row(row: Row, fields: tuple[str, ...], where: str, notes: Notes) -> Piece | None:
    """The conversation in `fields`; or None, with a note, if it has no answer to learn."""
    if _is_marked_bad(row, fields):
        notes.add(MARKED_BAD, where)
        return None
    if fields == PREFERENCE and _is_transcript(row):
        del row["rejected"]
        return Piece(clean(row.pop("chosen")))
    said = set[str]()
    unanswered = len(fields) == 2 and is_blank(
        row.get("chosen" if fields == PREFERENCE else fields[1])
    )
    if fields == PREFERENCE:
        messages = _preferred(row, said)
    elif len(fields) == 1:
        messages = read_messages(row.pop(fields[0], None), said)
    else:
        messages = _asked(row, fields[0], said) + _answer(row, fields[1], said)
    found = _piece(row, _greeting_as_context(messages), where, said)
    if not any(map(_teaches, found.messages)) or unanswered:
        notes.add(NO_ANSWER, where)
        return None
    for phrase in sorted(said):
        notes.add(phrase, where)
    return found


def prompt_of(row: Row, where: str) -> Piece | None:
    """What a row asks, without any answer at its end. None if it has no prompt."""
    said = set[str]()
    messages = _context(row, said, (*QUESTIONS, "text"))
    return _piece(row, messages, where, said) if messages else None


def _take(row: Row, *names: str) -> Any:
    return next((row.pop(name) for name in names if not is_blank(row.get(name))), None)


def _piece(row: Row, messages: list[Message], where: str, said: set[str]) -> Piece:
    """The messages, with the row's system prompt and tools."""
    if media := next((name for name in MEDIA if not is_blank(parsed(row.get(name)))), None):
        raise ValueError(f'this row has "{media}", and only text can be learned. Remove the row.')
    if messages[0].role != "system" and (system := _take(row, "system", "system_prompt")):
        messages = [read_message({"role": "system", "content": system}, said), *messages]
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


def _are_messages(value: Any) -> bool:
    spelt = isinstance(value, str) and value.startswith(('[{"role"', "[{'role'"))
    return isinstance(value, list) or spelt


def _asked(row: Row, name: str, said: set[str]) -> list[Message]:
    """A prompt, which is text or messages, after any history. No answer in it is scored."""
    value, history = row.pop(name, None), _history(_take(row, "history"))
    if _are_messages(value):
        return history + [x._replace(scored=False) for x in read_messages(value, said)]
    if options := next((x for x in ("choices", "options") if not is_blank(row.get(x))), None):
        raise ValueError(f'its answer needs its "{options}". Write them into "{name}".')
    parts = [x for x in (value, _take(row, "input", "context")) if not is_blank(x)]
    if not parts or isinstance(value, dict):
        raise ValueError(f'"{name}" must be text, but is {show(value)}. Repair the row.')
    return [*history, Message("user", valid("\n\n".join(map(as_text, parts))))]


def _answer(row: Row, name: str, said: set[str]) -> list[Message]:
    value = row.pop(name, None)
    if isinstance(value, dict) and {"role", "from"} & set(map(fold, value)):
        value = [value]
    if isinstance(value, dict):
        raise ValueError(f'"{name}" must be text, but is {show(value)}. Repair the row.')
    text = "" if is_blank(value) else value
    messages = (
        read_messages(text, said)
        if _are_messages(text)
        else [Message("assistant", valid(as_text(text)), scored=True)]
    )
    if not messages[-1].others and (reasoning := _take(row, *REASONING)):
        messages[-1] = messages[-1]._replace(others=as_reasoning(reasoning))
    return messages


def _context(row: Row, said: set[str], names: tuple[str, ...]) -> list[Message]:
    """What leads up to a row's last answer. Nothing in it is scored."""
    if (given := _take(row, *MESSAGE_FIELDS)) is not None:
        messages = [x._replace(scored=False) for x in read_messages(given, said)]
    else:
        name = next((name for name in names if not is_blank(row.get(name))), None)
        messages = _asked(row, name, said) if name else []
    while messages and messages[-1].role == "assistant":
        messages.pop()
    return messages


def _is_transcript(row: Row) -> bool:
    """Whether a preference is between two whole texts, with no prompt beside them."""
    prompts = (row.get(name) for name in (*MESSAGE_FIELDS, *QUESTIONS, "input"))
    text = isinstance(chosen := row["chosen"], str) and chosen.strip() and not _are_messages(chosen)
    return bool(text) and all(map(is_blank, prompts))


def _preferred(row: Row, said: set[str]) -> list[Message]:
    """The conversation that ends in the "chosen" answer. Only that answer was judged."""
    del row["rejected"]
    context, chosen = _context(row, said, (*QUESTIONS, "input")), _answer(row, "chosen", said)
    if chosen[0].role not in ("system", "user"):
        return context + chosen
    asked = max(n for n, x in enumerate(chosen) if x.role in ("system", "user"))
    return [x._replace(scored=x.scored and n > asked) for n, x in enumerate(chosen)]


def _history(value: Any) -> list[Message]:
    """The earlier exchanges of an Alpaca row, each a question and its answer."""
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


def _greeting_as_context(messages: list[Message]) -> list[Message]:
    """What the assistant says first, before any other message, answers nothing."""
    first = next((n for n, x in enumerate(messages) if x.role != "assistant"), len(messages))
    return [x._replace(scored=False) for x in messages[:first]] + messages[first:]


def _teaches(message: Message) -> bool:
    acts = message.others.keys() & {"tool_calls", *REASONING}
    return message.scored and bool(acts or not is_blank(message.content))
