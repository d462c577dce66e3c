"""`Examples`: the `Dataset` of sources that are held in memory."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fp8train.data import flags
from fp8train.data.dataset import Fork, HeldOutSet, Position
from fp8train.data.examples.reading import Example, ExampleReader, Source
from fp8train.data.mixture import draw, row_at
from fp8train.errors import UsageError, warn

Row = list[Example]


def _one_a_row(examples: list[Example]) -> list[Row]:
    return [[example] for example in examples]


class Examples:
    """A mixture of sources, whose rows each hold some examples. A batch is its rows' numbers."""

    packed = True

    def __init__(
        self,
        reader: ExampleReader,
        sources: Mapping[str, Source],
        seq_len: int,
        seed: int,
        *,
        longest: int,
        arrange: Callable[[list[Example]], list[Row]] = _one_a_row,
        repeats: int = 1,
        fill: int | None = None,
    ) -> None:
        """An example may have `longest` tokens. A row is drawn `repeats` times, side by side."""
        self.tokenizer = reader.tokenizer
        self.template = reader.encoder.template if reader.chatted else None
        self.seq_len, self.seed, self._repeats = seq_len, seed, repeats
        self._sources, self._noun, self._fill = sources, reader.noun, fill
        total = sum(source.weight for source in sources.values())
        self._shares = {name: source.weight / total for name, source in sources.items()}

        def rows_of(some: list[Example], what: str) -> list[Row]:
            kept = [x for x in some if len(x.entries) <= longest]
            if len(kept) < len(some):
                first = next(x for x in some if len(x.entries) > longest)
                message = (
                    f"{what}: {len(some) - len(kept):,} of {len(some):,} {self._noun}s do not fit "
                    f"seq_len={seq_len}, which leaves them {max(longest, 0):,} tokens. The first "
                    f"has {len(first.entries):,}: {first.where}."
                )
                if not kept:
                    raise UsageError(f"{message} Raise seq_len.")
                warn(f"{message} They are left out.", once=True)
            return arrange(kept) if kept else []

        self.rows: list[Row] = []  # of all sources
        self._ranges: dict[str, range] = {}
        self.held_out: dict[str, HeldOutSet] = {}
        for name, source in sources.items():
            start = len(self.rows)
            self.rows += rows_of(source.train, source.label)
            self._ranges[name] = range(start, len(self.rows))
            for label, some in source.held_out.items():
                rows = rows_of(some, f"the held-out part of {source.label}")
                share = self._shares[name] / len(source.held_out)
                self.held_out[label] = HeldOutSet(rows, len(rows), share)

    @property
    def size(self) -> int:
        return len(self.rows) * self._repeats

    def start(self) -> Position:
        return dict.fromkeys(self._sources, 0)

    def batch(
        self,
        position: Position,
        size: int,
        only: Sequence[int] | None = None,
        fork: Fork | None = None,
    ) -> tuple[np.ndarray, Position]:
        fork, each = fork or Fork(), self._repeats
        draws, given = draw(self._shares, position, size // each, fork, each)
        ranges = ((self._ranges[name], name, turn) for name, turn in draws)
        numbers = [own[row_at(name, turn, len(own), self.seed, fork)] for own, name, turn in ranges]
        drawn = np.repeat(numbers, each)
        return drawn if only is None else drawn[list(only)], given

    @functools.cached_property
    def _contents(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "content": _digest(source.train),
                "training_tokens": _tokens(self.rows[n] for n in self._ranges[name]),
                "share": round(self._shares[name], 12),
            }
            for name, source in self._sources.items()
        }

    def identity(self) -> dict[str, Any]:
        data: dict[str, Any] = {"tokenizer": self.tokenizer.fingerprint, "sources": self._contents}
        data |= {"pack": True, "chat": self.template is not None, "rows": f"{self._noun}s"}
        data |= {"group": self._repeats} if self._repeats > 1 else {}
        data |= {"fill": self._fill} if self._fill else {}
        return {"seq_len": self.seq_len, "seed": self.seed, "data": data}

    def held_out_identity(self) -> dict[str, str]:
        sets = (own for source in self._sources.values() for own in source.held_out.items())
        return {label: _digest(some) for label, some in sets}

    def used_tokens(self) -> np.ndarray:
        """Return the ids that occur in the data, sorted."""
        used = np.zeros(self.tokenizer.size, bool)
        for example in (x for row in self.rows for x in row):
            used[example.entries & flags.ID] = True
        return np.flatnonzero(used)

    def describe(self, rows_drawn: int, start: Position | None = None) -> list[dict[str, Any]]:
        found, start = [], start or self.start()
        for name, source in self._sources.items():
            rows, share = [self.rows[n] for n in self._ranges[name]], self._shares[name]
            held_out = list(source.held_out.values())
            found.append(
                {
                    "name": name,
                    "path": source.label,
                    "share": share,
                    "unit": self._noun,
                    "examples": sum(map(len, rows)),
                    "held_out_examples": sum(map(len, held_out)),
                    "held_out_copies": source.copies,
                    "tokens": _tokens([*rows, *held_out]),
                    "training_tokens": _tokens(rows),
                    "held_out_tokens": _tokens(held_out),
                    "epochs": (start[name] + rows_drawn * share) / (len(rows) * self._repeats),
                    "notes": source.notes.described(),
                }
            )
        return found


def _digest(examples: list[Example]) -> str:
    return hashlib.sha256("".join(x.digest for x in examples).encode()).hexdigest()[:16]


def _tokens(rows: Iterable[Row]) -> int:
    return sum(len(x.entries) for row in rows for x in row)
