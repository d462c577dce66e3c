"""The base of the objectives whose data is examples, and not a stream of text."""

import abc
import contextlib
import itertools
from typing import Any

import numpy as np

from fp8train.config.schema import Config
from fp8train.data import flags
from fp8train.data.examples.mixed import Examples
from fp8train.data.examples.reading import ExampleReader, Source, read_sources
from fp8train.data.notes import Notes
from fp8train.data.readers.fields import as_text
from fp8train.data.readers.reader import Reader
from fp8train.data.sources import Begun
from fp8train.data.tokenizer import Tokenizer
from fp8train.tracking.data_progress import tokenizing
from fp8train.training.objective import Objective


class OnExamples(Objective):
    """An objective that reads its data into memory, an example a row."""

    sides: tuple[str, ...] = ("",)  # what follows an example's name, for each of its documents

    @abc.abstractmethod
    def reader(self, tokenizer: Tokenizer, vocabulary: int | None) -> ExampleReader:
        """Return the reader of its rows."""

    @abc.abstractmethod
    def arrange(
        self, reader: ExampleReader, sources: dict[str, Source], lengths: list[int], mesh: Any
    ) -> tuple[Examples, Config]:
        """Put the examples, which have these `lengths`, in rows. Also returns the fitted config."""

    def open(self, tokenizer: Tokenizer, begun: Begun | None, mesh: Any) -> tuple[Any, Config]:
        reader = self.reader(tokenizer, self._vocabulary(tokenizer))
        with tokenizing() as progress:
            sources = read_sources(reader, progress)
        sets = (some for x in sources.values() for some in (x.train, *x.held_out.values()))
        entries = [example.entries for some in sets for example in some]
        data, config = self.arrange(reader, sources, list(map(len, entries)), mesh)
        largest = max(int((x & flags.ID).max()) for x in entries)
        return data, self._grown(config, tokenizer, largest)

    def documents(self, tokenizer: Tokenizer, count: int, seq_len: int) -> list[dict[str, Any]]:
        reader, found = self.reader(tokenizer, self._shown_vocabulary(tokenizer)), []
        for name, source in self.config.data.named_sources().items():
            notes = Notes()
            with contextlib.closing(reader.read(Reader(source), notes, lambda *_: None)) as every:
                for number, example in enumerate(itertools.islice(every, count), 1):
                    cuts = np.flatnonzero(example.entries & flags.FIRST)[1:]
                    for side, own in zip(self.sides, np.split(example.entries, cuts), strict=True):
                        ids = (own & flags.ID).tolist()
                        document = {
                            "source": name,
                            "title": f"{reader.noun} {number}{side}",
                            "tokens": ids,
                            "scored": (own & flags.UNSCORED == 0).tolist(),
                            "text": tokenizer.decode(ids, special=True),
                            "whole": True,
                            "cut_at": None,
                            "fields": {str(k): as_text(x) for k, x in example.fields.items()},
                        }
                        found.append(document)
            notes.tell()
        return found

    def _amounts(self, source: dict[str, Any]) -> str:
        return f"{source['examples']:,} {source['unit']}s, {source['held_out_examples']:,}"
