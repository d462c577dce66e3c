"""How a row's fields are named, and how their text is made uniform."""

import re
from collections.abc import Iterable

USUAL_FIELDS = ("text", "content")
_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
PAIR = ("prompt", "completion")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def fold(name: object) -> str:
    """A field's name as it is matched: without regard to letter case or padding."""
    return str(name).replace("\ufeff", "").strip().casefold()


def wanted_names(text_field: str | None) -> tuple[str, ...]:
    return (fold(text_field),) if text_field else USUAL_FIELDS


def chat_fields(names: Iterable[object]) -> tuple[str, ...]:
    """Among these, the field of the messages; or else `PAIR`; or else none."""
    folded = set(map(fold, names))
    found = [name for name in _MESSAGE_FIELDS if name in folded]
    return (found[0],) if found else PAIR if folded >= set(PAIR) else ()


def clean(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # JSON can spell half a surrogate pair, which no tokenizer can take.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
