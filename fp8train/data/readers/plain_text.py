"""Cuts one long document into pieces that tokenize as the whole would."""

import re
from collections.abc import Iterator

from fp8train.data.readers.piece import Piece

_SEARCH_CHARS = 2**16
# No common tokenizer merges across a space between two letters. Scripts that use no spaces
# fall back on the start of a line.
_CUTS = [re.compile(r"(?s).*[^\W\d_](?= [^\W\d_])"), re.compile(r"(?s).*\S\n(?=\S)")]


def pieces(chunks: Iterator[str]) -> Iterator[Piece]:
    """Yield a document in pieces of about a chunk each. A blank one is one piece with no text."""
    pending, first = "", True
    for chunk in chunks:
        if len(pending) > _SEARCH_CHARS:
            cut = _last_cut(pending)
            yield Piece(pending[:cut], first, last=False)
            pending, first = pending[cut:], False
        pending += chunk
    yield Piece("" if first and pending.isspace() else pending, first)


def _last_cut(text: str) -> int:
    found = (pattern.match(text, len(text) - _SEARCH_CHARS) for pattern in _CUTS)
    return next((match.end() for match in found if match), len(text) - 1)
