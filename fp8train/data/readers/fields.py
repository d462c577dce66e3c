"""Knows the names of a row's fields, and normalizes their values."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

USUAL_FIELDS = ("text", "content")
TOKEN_FIELD = "input_ids"
MESSAGE_FIELDS = ("messages", "conversations", "conversation")
QUESTIONS = ("prompt", "instruction", "question", "problem", "query")
PREFERENCE = ("chosen", "rejected")
_ANSWERS = ("completion", "output", "response", "solution", "answer")
_CHAT_FORMS = (  # in order of precedence
    PREFERENCE,
    *((name,) for name in MESSAGE_FIELDS),
    *((question, answer) for answer in _ANSWERS for question in QUESTIONS),
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_WORDS = re.compile(r"[^\W\d]\W*\s\W*[^\W\d]|[^\W\x00-\u024f]{4}")


def fold(name: object) -> str:
    """Normalize a field's name for matching, so that letter case and padding do not count."""
    return str(name).replace("\ufeff", "").strip().casefold()


def chat_fields(names: Iterable[object]) -> tuple[str, ...]:
    """Return the names that hold a conversation: a preference, its messages, a pair, or none."""
    return next(filter(set(map(fold, names)).issuperset, _CHAT_FORMS), ())


def is_blank(value: Any) -> bool:
    """Whether a field holds nothing. A table gives a missing value as "", and pandas as NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and value != value)


def is_list_of(value: Any, kind: Any) -> bool:
    """Whether a value is a list that starts with an item of this kind."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)


def is_prose(value: Any) -> bool:
    """Whether a value is words, rather than a label, an id or a number.

    Some scripts put no spaces between words.
    """
    return isinstance(value, str) and _WORDS.search(value, 0, 1000) is not None


def parsed(value: Any) -> Any:
    """Parse a list or an object that is written as JSON or by pandas. Leave other values alone."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # A NumPy array has line breaks between its objects, and no commas.
            return ast.literal_eval(value.strip().replace("}\n {", "}, {"))
    return value


def as_text(value: Any) -> str:
    """Write a value as JSON, unless it is a string."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def clean(text: str) -> str:
    """Turn a document's line endings into line feeds, and replace lone surrogates."""
    return valid(text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text)


def valid(text: str) -> str:
    """Replace lone surrogates, which JSON can spell but no tokenizer takes."""
    if text.isascii():
        return text
    try:
        text.encode()  # Many times as fast as the search.
    except UnicodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


def map_text(function: Any, value: Any) -> Any:
    """Apply `function` to each string in nested lists and objects, keys included."""
    if isinstance(value, dict):
        return {map_text(function, key): map_text(function, x) for key, x in value.items()}
    if isinstance(value, list):
        return [map_text(function, x) for x in value]
    return function(value) if isinstance(value, str) else value
