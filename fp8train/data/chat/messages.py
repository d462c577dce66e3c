"""Reads a list of messages, in any of the spellings that data sets use.

Each function raises `ValueError`, with the cause and the fix.
"""

import contextlib
import json
from typing import Any

from fp8train.data.readers.fields import fold, is_blank, map_text, parsed, valid
from fp8train.data.readers.piece import Message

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


def read_messages(given: Any) -> list[Message]:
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
            messages.append(read_message(parsed(value)))
        except ValueError as error:
            cause = str(error).removesuffix(". Repair the row.")
            raise ValueError(f"message {number} {cause}. Repair or remove the row.") from None
    return messages


def read_message(value: Any) -> Message:
    """Read one turn, with its reasoning, its calls and its marks."""
    if not isinstance(value, dict):
        raise ValueError(f'must be an object with "role" and "content", but is {show(value)}')
    fields = {fold(name): x for name, x in value.items() if x is not None}
    given = fields.pop("role", None) or fields.pop("from", None)
    if (role := _ROLES.get(fold(given))) is None:
        raise ValueError(
            f'must have the "role" system, user, assistant or tool, but it is {show(given)}'
        )
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if isinstance(content, str) and not fields and given != "function_call":
        return Message(role, valid(content), role == "assistant")

    if fold(given) == "function_call":  # ShareGPT's
        fields["function_call"], content = content, ""
    if media := next((name for name in MEDIA if not is_blank(fields.get(name))), None):
        raise ValueError(f'has "{media}", and only text can be learned')
    marked = _take_marks(fields)
    if isinstance(content, list) and (role != "tool" or all(map(_is_text_part, content))):
        content = _joined(content, fields)
    for name in [name for name in REASONING if name in fields]:
        if not is_blank(reasoning := fields.pop(name)):
            fields |= as_reasoning(reasoning)
            break
    calls = as_objects(fields.pop("tool_calls", None), 'has "tool_calls" that')
    for call in as_objects(fields.pop("function_call", None), 'has a "function_call" that'):
        calls.append({"type": "function", "function": call})
    if not all(isinstance(function_of(call).get("name"), str) for call in calls):
        raise ValueError('calls a tool that has no "name"')
    fields |= {"tool_calls": list(map(_with_arguments_parsed, calls))} if calls else {}

    structured = role == "tool" and isinstance(content, dict | list)
    silent = content is None and role == "assistant" and (calls or REASONING[0] in fields)
    if not (isinstance(content, str) or structured or silent):
        raise ValueError(f'must have text as its "content", but it is {show(content)}')
    scored, mismarked = role == "assistant" and marked is not False, role != "assistant" and marked
    return Message(role, map_text(valid, content), scored, map_text(valid, fields), bool(mismarked))


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a tool's call or definition that has its "name" key."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """Copy a tool's call, and set `fields` in the part that has its "name" key."""
    own = function_of(call)
    return call | fields if own is call else call | {"function": own | fields}


def _with_arguments_parsed(call: dict[str, Any]) -> dict[str, Any]:
    """Parse a call's arguments if they are a JSON object in a string, as vLLM does."""
    if isinstance(given := function_of(call).get("arguments"), str):
        with contextlib.suppress(ValueError):
            if isinstance(arguments := json.loads(given.strip() or "{}"), dict):
                return with_function(call, arguments=arguments)
    return call


def _take_marks(fields: dict[str, Any]) -> bool | None:
    """Remove a turn's marks from `fields`; say whether they ask to learn it, if it has any."""
    marks = {name: fields.pop(name) for name in _MARKS if name in fields}
    for name, mark in marks.items():
        if mark not in (0, 1):
            raise ValueError(f'may have a "{name}" of 0 or 1, but it is {show(mark)}')
    if fields.get("label") is False:
        return False
    return all(mark == _MARKS[name] for name, mark in marks.items()) if marks else None


def _joined(parts: list[Any], fields: dict[str, Any]) -> str:
    """Join content that is a list of parts. Parts of reasoning go to `fields`."""
    texts = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in REASONING and isinstance(own := part.get(kind, part.get("text")), str):
            before = as_reasoning(fields.get(REASONING[0]) or "")[REASONING[0]]
            fields[REASONING[0]] = before + own
        elif _is_text_part(part):
            texts.append(part if isinstance(part, str) else part["text"])
        else:
            raise ValueError(f"has a part of type {show(kind)}, and only text can be learned")
    return "".join(texts)


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, str)
    return isinstance(part.get("text"), str) and part.get("type") not in MEDIA


def as_reasoning(value: Any) -> dict[str, str]:
    if not isinstance(value, str):
        raise ValueError(f"has reasoning that is {show(value)}, not text. Repair the row.")
    return dict.fromkeys(REASONING, valid(value))


def as_objects(value: Any, called: str) -> list[dict[str, Any]]:
    """Read tools or calls as a list. Data sets often hold it, or each entry, as JSON."""
    if is_blank(value := parsed(value)):
        return []
    objects = list(map(parsed, value)) if isinstance(value, list) else [value]
    if not all(isinstance(x, dict) for x in objects):
        raise ValueError(f"{called} must be a list of objects. Repair the row.")
    return objects


def show(value: Any) -> str:
    if value is None:
        return "missing"
    return f"of type {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:40]
