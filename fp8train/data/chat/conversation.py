"""Finds the conversation in a row: its `messages`, a prompt and its completion, or Alpaca's fields.

Each function raises `ValueError`, with the cause and the fix.
"""

from typing import Any

from fp8train.data.notes import Notes
from fp8train.data.readers.fields import fold, is_blank, map_text, parsed, valid
from fp8train.data.readers.piece import Message, Piece

MAX_MESSAGES = 100_000
REASONING = ("reasoning_content", "reasoning", "thinking")  # Templates know it by any of these.
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
# The marks that say whether a turn is to be learned, and the value that says so.
_MARKS = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "train_on_turn"), True),
    **dict.fromkeys(("loss", "loss_mask", "step_loss_mask", "loss_weight"), True),
    **dict.fromkeys(("mask", "masked"), False),
}


def from_row(
    row: dict[str, Any], fields: tuple[str, ...], where: str, notes: Notes
) -> Piece | None:
    """The conversation in `fields`, with the row's system prompt and tools; None if it is blank.

    The row's names are folded. Each field that is used is taken out of it.
    """

    def take(*names: str) -> Any:
        return next((row.pop(name) for name in names if not is_blank(row.get(name))), None)

    if media := next((name for name in MEDIA if not is_blank(parsed(row.get(name)))), None):
        raise ValueError(f'this row has "{media}", and only text can be learned. Remove the row.')
    values, said = [row.pop(name, None) for name in fields], set[str]()
    if len(fields) == 1:
        messages = _messages(values[0], said)
    elif fields[0] == "prompt":
        messages = _pair(fields, *values, said=said)
    elif is_blank(values[1]):  # Alpaca itself has some of these.
        return None
    else:
        asked = [
            x if isinstance(x, str) else str(x) for x in (values[0], take("input", "context")) if x
        ]
        answer = str(values[1]) if type(values[1]) in (int, float) else values[1]
        messages = _pair(fields, "\n\n".join(asked), answer, said=said)
    if len(fields) == 2:
        messages[:0] = _history(take("history"))
        if not messages[-1].others and (reasoning := take(*REASONING)):
            messages[-1] = messages[-1]._replace(others=_reasoning(reasoning))

    for name in ("system", "system_prompt"):
        if messages[0].role != "system" and (system := take(name)):
            messages.insert(0, _message({"role": "system", "content": system}, said))
    variables = parsed(take("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise ValueError('"chat_template_kwargs" must be an object. Repair the row.')
    if tools := _objects(take("tools", "functions"), '"tools"'):
        variables = variables | {"tools": tools}
    _check(messages)
    for phrase in sorted(said):
        notes.add(phrase, where)
    return Piece("", messages=tuple(messages), where=where, variables=map_text(valid, variables))


def _pair(fields: tuple[str, ...], *values: Any, said: set[str]) -> list[Message]:
    """A prompt and its completion, each text or messages. An answer in the prompt is not scored."""

    def side(value: Any, name: str, role: str) -> list[Message]:
        spelt = isinstance(value, str) and value.startswith(('[{"role"', "[{'role'"))
        if isinstance(value, list) or spelt:
            return _messages(value, said)
        if not isinstance(value, str) or (role == "user" and not value.strip()):
            raise ValueError(f'"{name}" must be text, but is {_show(value)}. Repair the row.')
        return [Message(role, valid(value), scored=role == "assistant")]

    prompt, completion = map(side, values, fields, ("user", "assistant"))
    return [*(message._replace(scored=False) for message in prompt), *completion]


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


def _messages(given: Any, said: set[str]) -> list[Message]:
    if not isinstance(values := parsed(given), list) or not values:
        raise ValueError(
            'the messages must be a list, such as [{"role": "user", "content": "Hi"}, '
            '{"role": "assistant", "content": "Hello"}]. Repair or remove the row.'
        )
    if len(values) > MAX_MESSAGES:
        raise ValueError(f"this row has over {MAX_MESSAGES:,} messages. Split it.")
    messages = []
    for number, value in enumerate(values, 1):
        try:
            messages.append(_message(parsed(value), said))
        except ValueError as error:
            cause = str(error).removesuffix(". Repair the row.")
            raise ValueError(f"message {number} {cause}. Repair or remove the row.") from None
    return messages


def _message(value: Any, said: set[str]) -> Message:
    """One turn. What the user must be told of it is added to `said`."""
    if not isinstance(value, dict):
        raise ValueError(f'must be an object with "role" and "content", but is {_show(value)}')
    fields = {fold(name): x for name, x in value.items() if x is not None}
    given = fields.pop("role", None) or fields.pop("from", None)
    if (role := _ROLES.get(fold(given))) is None:
        raise ValueError(
            f'must have the "role" system, user, assistant or tool, but it is {_show(given)}'
        )
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if isinstance(content, str) and not fields and given != "function_call":
        return Message(role, valid(content), role == "assistant")

    if fold(given) == "function_call":  # ShareGPT's
        fields["function_call"], content = content, ""
    if media := next((name for name in MEDIA if not is_blank(fields.get(name))), None):
        raise ValueError(f'has "{media}", and only text can be learned')
    learned = _is_learned(fields, role, said)
    if isinstance(content, list) and (role != "tool" or all(map(_is_text_part, content))):
        content = _joined(content, fields)
    for name in [name for name in REASONING if name in fields]:
        if not is_blank(reasoning := fields.pop(name)):
            fields |= _reasoning(reasoning)
            break
    calls = _objects(fields.pop("tool_calls", None), 'has "tool_calls" that')
    for call in _objects(fields.pop("function_call", None), 'has a "function_call" that'):
        calls.append({"type": "function", "function": call})
    if not all(isinstance(function_of(call).get("name"), str) for call in calls):
        raise ValueError('calls a tool that has no "name"')
    fields |= {"tool_calls": calls} if calls else {}

    structured = role == "tool" and isinstance(content, dict | list)
    silent = content is None and role == "assistant" and (calls or REASONING[0] in fields)
    if not (isinstance(content, str) or structured or silent):
        raise ValueError(f'must have text as its "content", but it is {_show(content)}')
    return Message(role, map_text(valid, content), learned, map_text(valid, fields))


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool's call or definition that has its "name"."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """A copy of a tool's call, with `fields` set in the part that has its "name"."""
    own = function_of(call)
    return call | fields if own is call else call | {"function": own | fields}


def _is_learned(fields: dict[str, Any], role: str, said: set[str]) -> bool:
    """Whether a turn is an answer to learn. Its marks are taken out of `fields`."""
    marks = {name: fields.pop(name) for name in _MARKS if name in fields}
    for name, mark in marks.items():
        if mark not in (0, 1):
            raise ValueError(f'may have a "{name}" of 0 or 1, but it is {_show(mark)}')
    learned = all(mark == _MARKS[name] for name, mark in marks.items())
    if marks and learned and role != "assistant":
        said.add("in # row(s), a turn is marked to be learned, but only the assistant's are")
    return learned and role == "assistant"


def _joined(parts: list[Any], fields: dict[str, Any]) -> str:
    """The text of content that is a list of parts. Parts of reasoning go to `fields`."""
    texts = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in REASONING and isinstance(own := part.get(kind, part.get("text")), str):
            fields[REASONING[0]] = fields.get(REASONING[0], "") + own
        elif _is_text_part(part):
            texts.append(part if isinstance(part, str) else part["text"])
        else:
            raise ValueError(f"has a part of type {_show(kind)}, and only text can be learned")
    return "".join(texts)


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, str)
    return isinstance(part.get("text"), str) and part.get("type") not in MEDIA


def _reasoning(value: Any) -> dict[str, str]:
    if not isinstance(value, str):
        raise ValueError(f"has reasoning that is {_show(value)}, not text. Repair the row.")
    return dict.fromkeys(REASONING, valid(value))


def _objects(value: Any, called: str) -> list[dict[str, Any]]:
    """Tools or calls as a list of objects. Data sets often hold it, or each of them, as JSON."""
    if is_blank(value := parsed(value)):
        return []
    objects = list(map(parsed, value)) if isinstance(value, list) else [value]
    if not all(isinstance(x, dict) for x in objects):
        raise ValueError(f"{called} must be a list of objects. Repair the row.")
    return objects


def _check(messages: list[Message]) -> None:
    answers = (message for message in messages if message.scored)
    if all(
        is_blank(x.content) and not x.others.keys() & {"tool_calls", *REASONING} for x in answers
    ):
        raise ValueError("this row has no assistant's answer to learn. Add one, or remove the row.")
    if messages[0].scored:
        raise ValueError("this row starts with an answer. Put a user's message before it.")


def _show(value: Any) -> str:
    if value is None:
        return "missing"
    return f"of type {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:40]
