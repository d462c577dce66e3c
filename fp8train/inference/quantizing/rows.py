"""The rows of text on which an export is calibrated, mended and scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from fp8train.config.data import DataConfig
from fp8train.config.objectives import ObjectiveConfig
from fp8train.config.parse import parse
from fp8train.data.corpus import Corpus
from fp8train.data.rows import Rows
from fp8train.data.sources import Sources
from fp8train.errors import UsageError
from fp8train.inference.score import open_rows
from fp8train.inference.source import Source
from fp8train.runs.begun import begun_on
from fp8train.runs.folder import read_config
from fp8train.tracking.data_progress import tokenizing

_MOST_TOKENS = {"cpu": 2**13, "gpu": 2**18}  # Both sides score the same rows, so few will do.


@dataclass(frozen=True, eq=False)
class RowSample:
    """Some rows, each with at most `seq_len` targets."""

    rows: Sequence[np.ndarray]
    seq_len: int

    @classmethod
    def spaced(cls, sets: Sequence[Rows], seq_len: int, share: float = 1) -> "RowSample":
        """Take evenly spaced rows of some sets: at most this share of what the device scores."""
        ends = np.cumsum([0, *(rows.count for rows in sets)])
        places = _evenly(int(ends[-1]), seq_len, share)
        owners = np.searchsorted(ends, places, side="right") - 1
        pairs = zip(owners, places, strict=True)
        return cls([sets[owner][int(place - ends[owner])] for owner, place in pairs], seq_len)

    def thinned(self, share: float) -> "RowSample":
        """Return at most this share of the rows that the device scores."""
        places = _evenly(len(self), self.seq_len, share)
        if len(places) == len(self):  # The same sample, so that its losses are known already.
            return self
        return replace(self, rows=[self.rows[n] for n in places])

    def __len__(self) -> int:
        return len(self.rows)


def _evenly(total: int, seq_len: int, share: float) -> list[int]:
    most = max(_MOST_TOKENS.get(jax.default_backend(), 0) // seq_len, 1)
    count = min(max(int(share * most), 1), total)
    return [n * total // count for n in range(count)]


class ExportRows(NamedTuple):
    """An export's rows, by their use. All but `calibration` are held out, and may be empty."""

    calibration: RowSample
    scored: RowSample
    tuning: RowSample  # on which wide sites are chosen
    reported: RowSample  # after that choice. It shares no row with `tuning`, if there are two.

    @classmethod
    def of(cls, source: Source, path: str | None) -> "ExportRows":
        """Take them from the data at `path`, or else from a run's training and held-out data."""
        if path:
            rows, seq_len = open_rows(source, DataConfig(path, pack=source.packed or None))
            training, held_out = None, [rows]
        else:
            corpus, seq_len = _corpus_of(source), source.seq_len
            training = RowSample.spaced([x.train_rows for x in corpus.parts.values()], seq_len)
            held_out = [held.rows for held in corpus.held_out.values()]
        scored, both = (RowSample.spaced(held_out, seq_len, share) for share in (1, 2))
        even, odd = (replace(both, rows=both.rows[first::2]) for first in (0, 1))
        if len(odd) == len(scored):  # There are enough, and `scored` has the even ones.
            return cls(training or odd, scored, odd, scored)
        return cls(training or scored, scored, *((odd, even) if odd else (scored, scored)))


def _corpus_of(source: Source) -> Corpus:
    if not source.run:
        raise UsageError("this model comes with no data.")
    stored = read_config(source.run)
    kind = ObjectiveConfig.variants.get(stored.get("objective", {}).get("name"))
    if getattr(kind, "reads_examples", False):
        raise UsageError("this run holds out no text.")
    config = parse(DataConfig, stored.get("data"), "data")
    with tokenizing() as progress:
        sources = Sources(config, source.text.tokenizer, source.model.vocab_size, progress)
        return Corpus(sources, source.seq_len, 0, begun_on(str(source.run)))
