"""Encodes pieces for the token cache: as a plain stream of ids, or as marked documents."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from fp8train.data import flags
from fp8train.data.chat.template import ChatTemplate
from fp8train.data.readers.piece import Piece
from fp8train.data.tokenizer import Tokenizer
from fp8train.errors import UsageError


class NeedsPacking(UsageError):
    """The error for a conversation given to `Stream`, which cannot encode one."""


class Stream:
    """Encodes text as one plain stream of token ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.fingerprint = tokenizer.fingerprint
        self.dtype = np.min_scalar_type(tokenizer.size - 1)

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        if chat := next((piece for piece in pieces if piece.messages), None):
            raise NeedsPacking(f"{chat.where} is a conversation, so data.pack=false cannot work.")
        return self._tokenizer.encode(pieces)


class Documents:
    """Encodes pieces as ids with `flags`, which mark document starts and what is not scored."""

    dtype = np.dtype(np.uint32)

    def __init__(self, tokenizer: Tokenizer, chat_template: str | None) -> None:
        self._tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, chat_template)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.template.source.encode(errors="replace")).hexdigest()
        return f"{self._tokenizer.fingerprint}/documents/{digest[:16]}"

    def encode(self, pieces: Sequence[Piece]) -> np.ndarray:
        texts = iter(self._tokenizer.each([piece for piece in pieces if not piece.messages]))
        parts = [np.zeros(0, self.dtype)]
        for piece in pieces:
            entries = self._answers(piece) if piece.messages else np.array(next(texts), self.dtype)
            entries[: piece.first] |= flags.FIRST | flags.UNSCORED
            parts.append(entries)
        return np.concatenate(parts)

    def _answers(self, piece: Piece) -> np.ndarray:
        """Encode a conversation, up to the end of its last answer."""
        if not self.template.stop:
            raise UsageError(
                f"{self.template.label} ends an answer with no special token, so the model could "
                "not learn to stop. Give one that does with data.chat_template."
            )
        try:
            ids, scored = self.template.encode(piece.messages)
        except ValueError as error:
            raise UsageError(f"{piece.where}: {error}. Repair or remove the row.") from error
        entries = np.array(ids, self.dtype) | np.where(scored, 0, flags.UNSCORED).astype(self.dtype)
        return entries[: len(scored) - scored[::-1].argmax()]


Encoder = Stream | Documents
