"""How a row's fields are named, and how their text is made uniform."""

import re
from collections.abc import Iterable

USUAL_FIELDS = ("text", "content")
_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
PAIR = ("prompt", "completion")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def fold(name: object) -> str:
    """Normalize a field's name for matching, so that letter case and padding do not count."""
    return str(name).replace("\ufeff", "").strip().casefold()


def wanted_names(text_field: str | None) -> tuple[str, ...]:
    return (fold(text_field),) if text_field else USUAL_FIELDS


def chat_fields(names: Iterable[object]) -> tuple[str, ...]:
    """Return the names that hold a conversation: the messages' field, else `PAIR`, else none."""
    folded = set(map(fold, names))
    found = [name for name in _MESSAGE_FIELDS if name in folded]
    return (found[0],) if found else PAIR if folded >= set(PAIR) else ()


def clean(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # JSON can spell half a surrogate pair, which no tokenizer can take.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
