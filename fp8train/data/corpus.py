"""Cuts the sources of a run into rows, and mixes them into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fp8train.data import flags
from fp8train.data.cache.tokens import Span, TokenCache
from fp8train.data.dataset import Fork, Position
from fp8train.data.held_out import HeldOutSplit, by_position, without_copies
from fp8train.data.notes import Notes
from fp8train.data.rows import Rows, cut_rows, padded_batches
from fp8train.data.shuffle import shuffled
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
    held_out_rows: Rows
    notes: Notes
    cache: TokenCache  # with all of its documents
    held_out_digest: str  # of the cache that `held_out` is from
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
        kept = begun.as_cut if begun else ()
        as_cut = [name for name in sources if caches[name, False].manifest.digest[:16] in kept]
        splits = without_copies(splits, data.documents, labels, but=as_cut)

        total = sum(source.weight for source in sources.values())
        self.parts: dict[str, CorpusPart] = {}
        for name, (train, held_out, copies) in splits.items():
            cache, label, how = caches[name, False], labels[name], (data.progress, self.packed)
            self.parts[name] = part = CorpusPart(
                label,
                sources[name].weight / total,
                train,
                held_out,
                cut_rows(train, seq_len, label, *how, fill),
                cut_rows(held_out, seq_len, f"the held-out part of {label}", *how),
                data.notes((name, False), cache),
                cache,
                caches.get((name, True), cache).manifest.digest,
                copies,
            )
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
        given, fork = dict(position), fork or Fork()

        def lead(name: str) -> float:
            return (given[name] - fork.mixed_from.get(name, 0) + 0.5) / self.parts[name].share

        draws = []
        for _ in range(size):
            name = min(self.parts, key=lead)  # The one that is furthest behind its share.
            draws.append((name, given[name]))
            given[name] += 1
        rows = []
        for name, drawn in draws if only is None else (draws[nth] for nth in only):
            part, key = self.parts[name], fork.shuffled_as.get(name, name)
            epoch, index = divmod(drawn, part.rows)
            rows.append(part.train_rows[shuffled(index, part.rows, f"{self.seed}/{key}/{epoch}")])
        return np.stack(rows), given

    def held_out_batches(
        self, name: str, size: int, max_tokens: int | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield padded rows, each with its number of targets. `max_tokens` samples evenly."""
        part = self.parts[name]
        available = part.held_out_rows.count
        allowed = max(int(max_tokens * part.share) // self.seq_len, 1) if max_tokens else available
        count = min(available, allowed)
        rows = (part.held_out_rows[nth * available // count] for nth in range(count))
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
        return {name: p.held_out_digest[:16] for name, p in self.parts.items()}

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
