"""Finds the conversation in a row: its `messages`, or a prompt and its completion."""

import json
from typing import Any

from fp8train.data.readers.fields import clean, fold
from fp8train.data.readers.piece import Message

MAX_MESSAGES = 1000

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}


def from_messages(value: Any) -> tuple[Message, ...]:
    """Parse and check a row's list of messages.

    Raises `ValueError` with the cause and the fix, as does `from_pair`.
    """
    if isinstance(value, str):  # A table's cell holds them as JSON.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list) or not value:
        raise ValueError(
            'the messages must be a list, such as [{"role": "user", "content": "Hi"}, '
            '{"role": "assistant", "content": "Hello"}]. Repair or remove the row.'
        )
    return _checked(_messages(value))


def from_pair(prompt: Any, completion: Any) -> tuple[Message, ...]:
    """Build a conversation from a prompt and its completion, each of them text or messages.

    An answer inside the prompt is context, and is not scored.
    """

    def side(value: Any, name: str, role: str) -> list[Message]:
        if isinstance(value, list):
            return _messages(value)
        if not isinstance(value, str) or (role == "user" and not value.strip()):
            raise ValueError(f'"{name}" must be text, but is {_show(value)}. Repair the row.')
        return [Message(role, clean(value), scored=role == "assistant")]

    context = [message._replace(scored=False) for message in side(prompt, "prompt", "user")]
    return _checked([*context, *side(completion, "completion", "assistant")])


def _messages(values: list[Any]) -> list[Message]:
    if len(values) > MAX_MESSAGES:
        raise ValueError(f"this row has over {MAX_MESSAGES:,} messages. Split it.")
    messages = []
    for number, value in enumerate(values, 1):
        try:
            messages.append(_message(value))
        except ValueError as error:
            raise ValueError(f"message {number} {error}. Repair or remove the row.") from None
    return messages


def _message(value: Any) -> Message:
    if not isinstance(value, dict):
        raise ValueError(f'must be an object with "role" and "content", but is {_show(value)}')
    fields = {fold(name): x for name, x in value.items() if x is not None}
    given = fields.get("role", fields.get("from"))
    if fields.get("tool_calls") or fields.get("function_call") or fold(given) == "tool":
        raise ValueError("is a tool's call or result, and those are not implemented")
    role = _ROLES.get(fold(given))
    if role is None:
        raise ValueError(
            f'must have the "role" system, user or assistant, but it is {_show(given)}'
        )
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f'must have text as its "content", but it is {_show(content)}')
    weight = fields.get("weight", 1)
    if weight not in (0, 1):
        raise ValueError(f'may have a "weight" of 0 or 1, but it is {_show(weight)}')
    return Message(role, clean(content), scored=role == "assistant" and weight == 1)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _checked(messages: list[Message]) -> tuple[Message, ...]:
    answers = [message for message in messages if message.scored]
    if not any(answer.content.strip() for answer in answers):
        raise ValueError("this row has no assistant's answer to learn. Add one, or remove the row.")
    if messages[0].scored:
        raise ValueError("this row starts with an answer. Put a user's message before it.")
    return tuple(messages)


def _show(value: Any) -> str:
    if value is None:
        return "missing"
    return f"of type {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:40]
