"""Shows the first documents of each source as they will be trained on, with no cache."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fp8train.data.encoders import Encoder, needs_packing
from fp8train.data.notes import Notes
from fp8train.data.readers.piece import Piece
from fp8train.data.readers.reader import Reader
from fp8train.data.sources import Sources


def first_documents(sources: Sources, count: int, seq_len: int) -> list[dict[str, Any]]:
    """Return each source's first `count` documents. A very long text gives its first piece."""
    readers = {name: x for (name, held_out), x in sources.readers.items() if not held_out}
    notes = {name: Notes(reader.notes.entries()) for name, reader in readers.items()}
    pieces = {name: _first_pieces(reader, count, notes[name]) for name, reader in readers.items()}
    packed = sources.config.pack
    if packed is None:
        packed = any(map(needs_packing, itertools.chain(*pieces.values())))
    encoder, documents = sources.encoder(packed), []
    for name, reader in readers.items():
        own = list(_documents(encoder, pieces[name], notes[name], seq_len))
        if not own and len(pieces[name]) < count:
            raise reader.refusal_of_nothing(notes[name])
        left = reader.source.max_tokens or np.inf
        for document in own:
            encoder.check_id(max(document["tokens"]), reader.label)
            if left > 0:
                documents.append({"source": name} | document)
            left -= len(document["tokens"])
        if reader.source.path:
            notes[name].tell()
    return documents


def _first_pieces(reader: Reader, count: int, notes: Notes) -> list[Piece]:
    with contextlib.closing(reader.pieces(notes)) as pieces:
        return list(itertools.islice((piece for piece in pieces if piece.first), count))


def _documents(
    encoder: Encoder, pieces: list[Piece], notes: Notes, seq_len: int
) -> Iterator[dict[str, Any]]:
    for piece, ids, mask in encoder.encode(pieces, notes):
        scored = np.ones(len(ids), bool) if mask is None else mask.copy()
        scored[:1] &= not encoder.packed  # Nothing comes before it to predict it from.
        yield {
            "tokens": ids.tolist(),
            "scored": scored.tolist(),
            "text": encoder.tokenizer.decode(ids.tolist(), special=True),
            "whole": piece.last,
            "cut_at": seq_len + 1 if mask is not None and len(ids) > seq_len + 1 else None,
        }
