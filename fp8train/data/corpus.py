"""Cuts the sources of a run into rows, and mixes them into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fp8train.data import flags
from fp8train.data.cache.tokens import Span, TokenCache
from fp8train.data.dataset import Fork, HeldOutSet, Position
from fp8train.data.held_out import HeldOutSplit, by_position, without_copies
from fp8train.data.mixture import draw, row_at
from fp8train.data.notes import Notes
from fp8train.data.rows import Rows, cut_rows, padded_batches
from fp8train.data.sources import Begun, Sources
from fp8train.errors import UsageError, warn

_SCAN_TOKENS = 2**22


@dataclass(frozen=True)
class CorpusPart:
    """One source of a corpus."""

    label: str
    share: float
    train: Span
    held_out: Span
    train_rows: Rows
    notes: Notes
    cache: TokenCache  # with all of its documents
    copies: int  # see `HeldOutSplit`

    @property
    def rows(self) -> int:
        return self.train_rows.whole


class Corpus:
    """The `Dataset` of a language model: a mixture of tokenized sources."""

    def __init__(
        self,
        data: Sources,
        seq_len: int,
        seed: int,
        begun: Begun | None = None,
        fill: int | None = None,
    ) -> None:
        """With `fill`, a packed row takes no further document beyond so many tokens."""
        self.seq_len, self.seed, self._fill = seq_len, seed, fill
        config, sources = data.config, data.config.named_sources()
        if config.val_fraction is not None and all(s.has_own_held_out for s in sources.values()):
            warn(
                "data.val_fraction has no effect, because val_path or val_split is set.", once=True
            )
        encoder, caches = data.open(begun)
        self.tokenizer, self.packed = encoder.tokenizer, encoder.packed
        chat = any(cache.manifest.conversations for cache in caches.values())
        self.template = encoder.template if chat else None
        if config.chat_template and not chat:
            warn("data.chat_template has no effect, because no row is a conversation.", once=True)

        labels = {name: data.readers[name, False].label for name in sources}
        splits = {}
        for name in sources:
            cache = caches[name, False]
            if val := caches.get((name, True)):
                splits[name] = HeldOutSplit(Span(cache, 0, len(cache)), Span(val, 0, len(val)))
            else:
                splits[name] = by_position(cache, config.val_fraction, seq_len)
        further = {key: caches[key, True] for key, held in caches if held and key not in sources}
        splits |= {k: HeldOutSplit(Span(x, 0, 0), Span(x, 0, len(x))) for k, x in further.items()}
        kept = begun.as_cut if begun else ()
        as_cut = [name for name in sources if caches[name, False].manifest.digest[:16] in kept]
        splits = without_copies(splits, data.documents, labels, but=[*as_cut, *further])

        total = sum(source.weight for source in sources.values())
        self.parts: dict[str, CorpusPart] = {}
        self.held_out: dict[str, HeldOutSet] = {}  # by its label in the logs
        self._digests: dict[str, str] = {}  # of the caches that those are from
        for name in sources:
            train, held_out, copies = splits[name]
            cache, label, how = caches[name, False], labels[name], (data.progress, self.packed)
            self.parts[name] = part = CorpusPart(
                label,
                sources[name].weight / total,
                train,
                held_out,
                cut_rows(train, seq_len, label, *how, fill),
                data.notes((name, False), cache),
                cache,
                copies,
            )
            for key, logged in (sets := data.held_out[name] or {name: name}).items():
                what = f"the held-out {f'set {logged}' if len(sets) > 1 else 'part'} of {label}"
                rows = cut_rows(splits[key].held_out, seq_len, what, *how)
                self.held_out[logged] = HeldOutSet(rows, rows.count, part.share / len(sets))
                self._digests[key] = caches.get((key, True), cache).manifest.digest[:16]
            if not part.rows:
                raise UsageError(
                    f"{label} is too short: of its {len(cache):,} tokens, {len(part.train):,} "
                    f"are left to train on, and one row of seq_len={seq_len} takes {seq_len + 1}. "
                    "Add text, or lower seq_len or data.val_fraction."
                )

    def start(self) -> Position:
        return dict.fromkeys(self.parts, 0)

    @property
    def size(self) -> int:
        return sum(part.rows for part in self.parts.values())

    def batch(
        self,
        position: Position,
        size: int,
        only: Sequence[int] | None = None,
        fork: Fork | None = None,
    ) -> tuple[np.ndarray, Position]:
        fork, shares = fork or Fork(), {name: part.share for name, part in self.parts.items()}
        draws, given = draw(shares, position, size, fork)
        rows = []
        for name, turn in draws if only is None else (draws[nth] for nth in only):
            part = self.parts[name]
            rows.append(part.train_rows[row_at(name, turn, part.rows, self.seed, fork)])
        return np.stack(rows), given

    def held_out_batches(
        self, label: str, size: int, max_tokens: int | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield padded rows, each with its number of targets. `max_tokens` samples evenly."""
        rows = self.held_out[label].sample(max_tokens, self.seq_len)
        return padded_batches(rows, (size, self.seq_len + 1), flags.PADDING * self.packed)

    def identity(self) -> dict[str, Any]:
        """Return all that decides the rows and their order. It has no path: a corpus may move."""
        sources = {
            name: {
                "content": part.cache.manifest.digest[:16],
                "training_tokens": len(part.train),
                "share": round(part.share, 12),
            }
            | ({"copies": part.copies} if part.copies else {})
            for name, part in self.parts.items()
        }
        data: dict[str, Any] = {"tokenizer": self.tokenizer.fingerprint, "sources": sources}
        data |= {"pack": self.packed, "chat": self.template is not None}
        data |= {"fill": self._fill} if self._fill and self.packed else {}
        return {"seq_len": self.seq_len, "seed": self.seed, "data": data}

    def used_tokens(self) -> np.ndarray:
        """Return the ids that occur in the data, sorted."""
        used = np.zeros(0, np.int32)
        for part in self.parts.values():
            for _, entries in part.cache.scan(_SCAN_TOKENS):
                used = np.union1d(used, np.flatnonzero(np.bincount(entries & flags.ID)))
        return used

    def held_out_identity(self) -> dict[str, str]:
        return self._digests

    def describe(self, rows_drawn: int, start: Position | None = None) -> list[dict[str, Any]]:
        start = start or self.start()
        return [
            {
                "name": name,
                "path": part.label,
                "share": part.share,
                "documents": part.cache.manifest.documents,
                "skipped_rows": part.cache.manifest.skipped,
                "tokens": len(part.cache),
                "training_tokens": len(part.train),
                "held_out_tokens": len(part.held_out),
                "held_out_copies": part.copies,
                "epochs": (start[name] + rows_drawn * part.share) / part.rows,
                "conversations": part.cache.manifest.conversations,
                "digest": part.cache.manifest.digest,
                "cache": str(part.cache.folder),
                "notes": part.notes.described(),
            }
            for name, part in self.parts.items()
        ]
