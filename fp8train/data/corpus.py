"""The sources of a run, cut into rows and addressed by position."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.config.schema import DataConfig, WeightedSource
from fp8train.data.cache import Progress, TokenCache, default_cache_dir, open_cache
from fp8train.data.locate import is_hub_name
from fp8train.data.reader import Reader
from fp8train.data.shuffle import shuffled
from fp8train.data.tokenizer import Tokenizer
from fp8train.errors import UsageError

log = logging.getLogger(__name__)

Position = dict[str, int]
"""How many rows each source has given: all that a checkpoint needs to know of the data."""


@dataclass(frozen=True)
class Span:
    """A stretch of a cache. Neighbouring rows share a token, so each is a target once."""

    cache: TokenCache
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def row(self, index: int, seq_len: int) -> np.ndarray:
        """`seq_len` + 1 tokens, or fewer at the end."""
        start = self.start + index * seq_len
        return self.cache.read(start, min(start + seq_len + 1, self.stop))


@dataclass(frozen=True)
class Part:
    """One source of a corpus."""

    label: str
    share: float
    train: Span
    held_out: Span
    rows: int


class Corpus:
    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        seq_len: int,
        seed: int,
        progress: Progress = lambda label, tokens: None,
    ) -> None:
        self.tokenizer, self.seq_len, self.seed = tokenizer, seq_len, seed
        sources = config.named_sources()
        if config.val_fraction is not None and all(s.val_path for s in sources.values()):
            log.warning("data.val_fraction has no effect, because val_path is set.")
        # Every path is checked before the first is read.
        readers = {name: (Reader(s), _val_reader(s)) for name, s in sources.items()}
        root = Path(config.cache_dir).expanduser() if config.cache_dir else default_cache_dir()
        total = sum(source.weight for source in sources.values())
        self.parts: dict[str, Part] = {}
        for name, (reader, val_reader) in readers.items():
            cache = open_cache(reader, tokenizer, root, progress)
            if val_reader:
                val = open_cache(val_reader, tokenizer, root, progress)
                train, held_out = Span(cache, 0, len(cache)), Span(val, 0, len(val))
            else:
                cut = max(len(cache) - self._tail(len(cache), config.val_fraction), 0)
                train, held_out = Span(cache, 0, cut), Span(cache, cut, len(cache))
            if len(train) <= seq_len:
                raise UsageError(
                    f"{reader.label} is too short: of its {len(cache):,} tokens, {len(train):,} "
                    f"are left to train on, and one row of seq_len={seq_len} takes {seq_len + 1}. "
                    "Add text, or lower seq_len or data.val_fraction."
                )
            rows = (len(train) - 1) // seq_len
            self.parts[name] = Part(
                reader.label, sources[name].weight / total, train, held_out, rows
            )

    def _tail(self, tokens: int, fraction: float | None) -> int:
        if fraction is None:
            return max(tokens // 100, self.seq_len + 1)
        return max(round(tokens * fraction), 2) if fraction else 0

    def start(self) -> Position:
        return dict.fromkeys(self.parts, 0)

    @property
    def size(self) -> int:
        """The rows in an epoch: those of all sources."""
        return sum(part.rows for part in self.parts.values())

    def batch(self, position: Position, size: int) -> tuple[np.ndarray, Position]:
        """The next `size` rows, and the position after them. A pure function."""
        given = dict(position)
        rows = []
        for _ in range(size):
            # The source that is furthest behind its share goes next.
            name = min(self.parts, key=lambda name: (given[name] + 0.5) / self.parts[name].share)
            part = self.parts[name]
            epoch, index = divmod(given[name], part.rows)
            row = shuffled(index, part.rows, f"{self.seed}/{name}/{epoch}")
            rows.append(part.train.row(row, self.seq_len))
            given[name] += 1
        return np.stack(rows), given

    def held_out_batches(
        self, name: str, size: int, max_tokens: int | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Padded rows, and each one's count of targets. Under a cap, rows are evenly spaced."""
        part = self.parts[name]
        available = max(-(-(len(part.held_out) - 1) // self.seq_len), 0)
        allowed = max(int(max_tokens * part.share) // self.seq_len, 1) if max_tokens else available
        count = min(available, allowed)
        for first in range(0, count, size):
            rows, lengths = np.zeros((size, self.seq_len + 1), np.int32), np.zeros(size, np.int32)
            for slot, nth in enumerate(range(first, min(first + size, count))):
                row = part.held_out.row(nth * available // count, self.seq_len)
                rows[slot, : len(row)], lengths[slot] = row, len(row) - 1
            yield rows, lengths

    def identity(self) -> dict[str, Any]:
        """What decides the rows and their order. Paths do not: a corpus may move."""
        sources = {
            name: {
                "content": part.train.cache.manifest.digest[:16],
                "training_tokens": len(part.train),
                "share": round(part.share, 12),
            }
            for name, part in self.parts.items()
        }
        data = {"tokenizer": self.tokenizer.fingerprint, "sources": sources}
        return {"seq_len": self.seq_len, "seed": self.seed, "data": data}

    def describe(self, rows_drawn: int) -> list[dict[str, Any]]:
        """Each source's counts, and the epochs that drawing so many rows makes of it."""
        return [
            {
                "name": name,
                "path": part.label,
                "share": part.share,
                "documents": part.train.cache.manifest.documents,
                "skipped_rows": part.train.cache.manifest.skipped,
                "tokens": len(part.train.cache),
                "training_tokens": len(part.train),
                "held_out_tokens": len(part.held_out),
                "epochs": rows_drawn * part.share / part.rows,
                "digest": part.train.cache.manifest.digest,
                "cache": str(part.train.cache.folder),
            }
            for name, part in self.parts.items()
        ]


def _val_reader(source: WeightedSource) -> Reader | None:
    if source.val_path is None:
        return None
    if not is_hub_name(source.val_path):
        return Reader(replace(source, path=source.val_path, subset=None, split=None, revision=None))
    if source.val_path != source.path:
        source = replace(source, subset=None, revision=None)
    return Reader(replace(source, path=source.val_path, split="validation"))
