"""Defines `Piece`, which every reader yields, and the `Message`s of a conversation."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

MAX_RECORD_CHARS = 256 * 2**20
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str  # system, user, assistant or tool
    content: str | None
    scored: bool = False  # whether it is an answer to learn
    others: Mapping[str, Any] = _NOTHING  # further keys for the template, such as "tool_calls"
    mismarked: bool = False  # whether its row asks to learn it, although it is no answer


class Piece(NamedTuple):
    """A document, a part of one too long to hold, a conversation, or a row of tokens."""

    text: str
    first: bool = True
    last: bool = True
    messages: tuple[Message, ...] = ()
    where: str = ""  # its file and line, unless it is text
    variables: Mapping[str, Any] = _NOTHING  # further ones for the template, such as "tools"
    ids: np.ndarray | None = None
    scored: np.ndarray | None = None  # for each of `ids`; None if all are

    @classmethod
    def asking(cls, text: str, where: str) -> "Piece":
        """Make a prompt: a conversation of one message, from the user."""
        return cls("", messages=(Message("user", text),), where=where)
