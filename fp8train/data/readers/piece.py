"""`Piece`, which every reader yields, and the `Message`s of a conversation."""

from typing import NamedTuple

MAX_RECORD_CHARS = 256 * 2**20


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str  # system, user or assistant
    content: str
    scored: bool = False  # whether it is an answer to learn


class Piece(NamedTuple):
    """A document, a part of one too long to hold, or a conversation.

    An empty row gives a piece with neither text nor messages.
    """

    text: str
    first: bool = True
    last: bool = True
    messages: tuple[Message, ...] = ()
    where: str = ""  # a conversation's file and line

    @property
    def characters(self) -> int:
        return len(self.text) + sum(len(message.content) for message in self.messages)


NO_TEXT = Piece("")
