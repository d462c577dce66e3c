"""Shows the first documents of each source as they will be trained on, with no cache."""

import contextlib
import itertools
from typing import Any

import numpy as np

from fp8train.data.encoders import needs_packing
from fp8train.data.notes import Notes
from fp8train.data.sources import Sources


def first_documents(sources: Sources, count: int, seq_len: int) -> list[dict[str, Any]]:
    """Return each source's first `count` documents. A very long text gives its first piece."""
    readers = {name: x for (name, held_out), x in sources.readers.items() if not held_out}
    notes = {name: Notes(reader.notes.entries()) for name, reader in readers.items()}
    pieces = {}
    for name, reader in readers.items():
        with contextlib.closing(reader.pieces(notes[name])) as every:
            pieces[name] = list(itertools.islice((x for x in every if x.first), count))
    packed = sources.config.pack
    if packed is None:
        packed = any(map(needs_packing, itertools.chain(*pieces.values())))
    encoder, documents = sources.encoder(packed), []
    for name, reader in readers.items():
        own = list(encoder.encode(pieces[name], notes[name]))
        if not own and len(pieces[name]) < count:
            raise reader.refusal_of_nothing(notes[name])
        left = reader.source.max_tokens or np.inf
        for piece, ids, mask in own:
            encoder.check_id(int(ids.max(initial=0)), reader.label)
            scored = np.ones(len(ids), bool) if mask is None else mask.copy()
            scored[:1] &= not encoder.packed  # Nothing comes before it to predict it from.
            document = {
                "source": name,
                "tokens": ids.tolist(),
                "scored": scored.tolist(),
                "text": encoder.tokenizer.decode(ids.tolist(), special=True),
                "whole": piece.last,
                "cut_at": seq_len + 1 if mask is not None and len(ids) > seq_len + 1 else None,
            }
            if left > 0:
                documents.append(document)
            left -= len(ids)
        if reader.source.path:
            notes[name].tell()
    return documents
