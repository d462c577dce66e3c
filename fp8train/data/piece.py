"""What every reader yields."""

from typing import NamedTuple

MAX_RECORD_CHARS = 256 * 2**20


class Piece(NamedTuple):
    """A document, or a part of one too long to hold. No text stands for a row that has none."""

    text: str
    first: bool = True
    last: bool = True


NO_TEXT = Piece("")
