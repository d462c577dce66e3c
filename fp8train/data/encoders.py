"""Encodes pieces for the token cache: as a plain stream of ids, or as marked documents."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fp8train.config.data import DataConfig
from fp8train.data import flags
from fp8train.data.chat.encoder import ChatEncoder
from fp8train.data.chat.template import ChatTemplate, own_templates
from fp8train.data.notes import Notes
from fp8train.data.readers.piece import Piece
from fp8train.data.tokenizer import Tokenizer
from fp8train.errors import UsageError

_NOTHING_TO_LEARN = "skipped # row(s) with no token to learn"


class NeedsPacking(UsageError):
    """The error for a row that is scored only in part, given to an encoder that does not pack."""


class Encoded(NamedTuple):
    """A piece's tokens."""

    piece: Piece
    ids: np.ndarray
    scored: np.ndarray | None = None  # None if all are


class Encoder:
    """Turns pieces into tokens. If `packed`, a cache holds them with their `flags`."""

    def __init__(
        self, config: DataConfig, tokenizer: Tokenizer, vocabulary: int | None, *, packed: bool
    ) -> None:
        """`vocabulary` is the size of the model's, which may differ from the tokenizer's."""
        self.tokenizer, self.packed = tokenizer, packed
        self.vocabulary = vocabulary or tokenizer.size
        self.dtype = np.dtype(np.uint32) if packed else np.min_scalar_type(tokenizer.size - 1)
        self._literal = config.special_tokens == "text"
        self.template = ChatTemplate(tokenizer, config.chat_template) if packed else None
        literal = config.special_tokens != "tokens"
        self.chat = self.template and ChatEncoder(self.template, literal=literal)
        self.fingerprint = [tokenizer.fingerprint, config.special_tokens]
        if self.template:  # A template may print any token that the settings name.
            named = [tokenizer.named(key) for key in sorted(tokenizer.settings) if "_token" in key]
            given = [self.template.source, own_templates(tokenizer).get("tool_use"), named]
            self.fingerprint.append(hashlib.sha256(ascii(given).encode()).hexdigest())

    def encode(self, pieces: Sequence[Piece], notes: Notes) -> Iterator[Encoded]:
        """Yield the tokens of each piece that has any to learn."""
        for piece in () if self.packed else filter(needs_packing, pieces):
            what = "is a conversation" if piece.messages else "has tokens that are not scored"
            raise NeedsPacking(f"{piece.where} {what}, so data.pack=false cannot work.")
        self.check_id(*worst_id([(x.ids, x.where) for x in pieces if x.ids is not None]))
        texts = [piece for piece in pieces if piece.text]
        tokenized = iter(self.tokenizer.documents(texts, literal=self._literal))
        for piece in pieces:
            if piece.text:
                yield Encoded(piece, next(tokenized))
                continue
            if piece.ids is None:
                own = Encoded(piece, *self.conversation(piece, notes))
            else:
                own = Encoded(piece, piece.ids, piece.scored)
            if len(own.ids) and (own.scored is None or own.scored[1:].any()):
                yield own
            else:
                notes.add(_NOTHING_TO_LEARN, piece.where)

    def conversation(self, piece: Piece, notes: Notes) -> tuple[np.ndarray, np.ndarray]:
        """Return a conversation's tokens to the end of its last answer, and which are scored."""
        assert self.chat
        ids, scored = self.chat.encode(piece, notes)
        end = len(ids) - scored[::-1].argmax()
        return ids[:end], scored[:end]

    def check_id(self, token: int, where: str) -> None:
        """Refuse a token that the model does not have."""
        if self.vocabulary <= token < self.tokenizer.size:
            raise UsageError(
                f"{where}: the data uses the token {self.tokenizer.spelling([token])}, for which "
                "the model's embedding has no row. Remove it, or train it with lora.rank=16."
            )
        if not 0 <= token < self.vocabulary:
            raise UsageError(
                f"{where}: the token {token:,} is outside the vocabulary of {self.vocabulary:,}. "
                "Set data.tokenizer to the one that made these tokens."
            )

    def entries(self, encoded: Sequence[Encoded]) -> np.ndarray:
        """Return the pieces' tokens in one array, as a cache holds them."""
        parts = [np.zeros(0, np.uint32), *(x.ids for x in encoded)]
        entries = np.concatenate(parts, dtype=np.uint32, casting="unsafe")
        if not self.packed:
            needed = np.min_scalar_type(entries.max(initial=0))  # Ready tokens may be larger.
            return entries.astype(np.promote_types(self.dtype, needed))
        at = 0
        for piece, ids, scored in encoded:
            if scored is not None:
                entries[at : at + len(ids)][~scored] |= flags.UNSCORED
            if piece.first and len(ids):
                entries[at] |= flags.FIRST | flags.UNSCORED
            at += len(ids)
        return entries


def worst_id(documents: Sequence[tuple[np.ndarray, str]]) -> tuple[int, str]:
    """Return the lowest id if it is negative, or else the highest, and its document's place."""
    every = np.concatenate([ids for ids, _ in documents] or [np.zeros(0)])
    if not len(every):
        return 0, ""
    at = every.argmin() if every.min() < 0 else every.argmax()
    owner = np.cumsum([len(ids) for ids, _ in documents]).searchsorted(at, "right")
    return int(every[at]), documents[int(owner)][1]


def needs_packing(piece: Piece) -> bool:
    """Whether only a part of the piece is scored, which only a packed row can express."""
    return bool(piece.messages) or piece.scored is not None
