"""What every reader yields."""

from typing import NamedTuple

MAX_RECORD_CHARS = 256 * 2**20


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str
    scored: bool = False  # whether it is an answer to learn


class Piece(NamedTuple):
    """A document, a part of one too long to hold, or a conversation. A row may have none."""

    text: str
    first: bool = True
    last: bool = True
    messages: tuple[Message, ...] = ()
    where: str = ""  # a conversation's file and line

    @property
    def characters(self) -> int:
        return len(self.text) + sum(len(message.content) for message in self.messages)


NO_TEXT = Piece("")
