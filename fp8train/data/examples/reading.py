"""Reads a config's examples into memory, and holds some out by their prompts."""

import abc
import contextlib
import functools
import hashlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from fp8train.config.data import DataConfig
from fp8train.data import flags
from fp8train.data.cache.build import OnProgress
from fp8train.data.chat.conversation import prompt_of
from fp8train.data.encoders import Encoder
from fp8train.data.examples import task
from fp8train.data.notes import Notes
from fp8train.data.readers.batches import read_rows
from fp8train.data.readers.data_file import Reading
from fp8train.data.readers.fields import (
    MESSAGE_FIELDS,
    PREFERENCE,
    as_text,
    chat_fields,
    fold,
    is_blank,
)
from fp8train.data.readers.reader import Reader
from fp8train.data.readers.records import NO_TEXT
from fp8train.data.tokenizer import Tokenizer
from fp8train.errors import UsageError, printable

EXAMPLE_TASK = "the example task"
_FITTING = {
    "dpo": "a preference",
    "next_token": "text or answers to learn",
    "grpo": "a prompt alone",
}


@dataclass(frozen=True, eq=False)
class Example:
    """One row of a file, tokenized."""

    entries: np.ndarray  # its tokens, with their `flags`
    prompt: Any  # as the row has it. No prompt is both trained on and held out.
    where: str
    fields: Mapping[str, Any] = field(default_factory=dict)  # the row's others, if they are needed

    @functools.cached_property
    def digest(self) -> str:
        """What stands for its tokens and its fields in a run's records."""
        fields = as_text(dict(self.fields)) if self.fields else ""
        content = self.entries.astype("<i4").tobytes() + fields.encode(errors="replace")
        return hashlib.sha256(content).hexdigest()[:16]

    @functools.cached_property
    def prompt_key(self) -> bytes:
        """What is equal for two examples if their prompts are."""
        return hashlib.sha256(as_text(self.prompt).encode(errors="surrogatepass")).digest()


class ExampleReader(abc.ABC):
    """Turns the rows of files into one objective's examples."""

    objective: ClassVar[str]
    noun: ClassVar[str]  # what an example is called
    needs: ClassVar[str]  # what a row must have
    unanswered: ClassVar[bool] = False  # whether a row may be a prompt alone

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, vocabulary: int | None) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.encoder = Encoder(config, tokenizer, vocabulary, packed=True)
        self.chatted = False  # whether any row has gone through the template

    @abc.abstractmethod
    def example(self, row: dict[str, Any], where: str, notes: Notes) -> Example | None:
        """Tokenize a row, or skip it with a note. A row that is at fault raises `ValueError`."""

    @abc.abstractmethod
    def example_task(self) -> Iterable[dict[str, Any]]:
        """Return the rows that stand in where there is no `data.path`."""

    def text_ids(self, text: str) -> list[int]:
        """Tokenize a text as the start of a document, with no template."""
        start, literal = self.tokenizer.start, self.config.special_tokens == "text"
        ids = self.tokenizer.batch([text], literal=literal)[0].tolist()
        return ids if ids[: len(start)] == start else start + ids

    def read(self, reader: Reader, notes: Notes, progress: OnProgress) -> Generator[Example]:
        """Yield a source's examples, up to its `max_tokens`. One that has none is refused."""
        tokens, most = 0, reader.source.max_tokens or np.inf
        for row, where, share in self._rows(reader, notes):
            if is_blank(row) or (isinstance(row, dict) and all(map(is_blank, row.values()))):
                notes.add(NO_TEXT, where)
                continue
            try:
                if not isinstance(row, dict):
                    raise self.wrong_kind({})
                found = self.example(row, where, notes)
            except UsageError:
                raise
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{where}: {error}") from None
            if found:
                self.encoder.check_id(int((found.entries & flags.ID).max()), where)
                if tokens + len(found.entries) > most:
                    break
                tokens += len(found.entries)
                progress(f"tokenizing {reader.label}", tokens, share)
                yield found
        if not tokens:
            causes = "".join(f"; {line}" for line in notes.lines())
            fix = "Check the path" + ", or raise max_tokens" * bool(reader.source.max_tokens)
            raise UsageError(f"{reader.label} holds no {self.noun}{causes}. {fix}.")

    def wrong_kind(self, row: Mapping[str, Any], needs: str | None = None) -> ValueError:
        """Return the error for a row that this objective cannot use. It names the one that can."""
        filled = {fold(name): x for name, x in row.items() if not is_blank(x)}
        fields, fitting = chat_fields(filled), "next_token"
        if fields == PREFERENCE:
            fitting = "dpo"
        elif (not fields or fields[0] in MESSAGE_FIELDS) and "text" not in filled:
            with contextlib.suppress(ValueError):
                asked = prompt_of(dict(filled), "")
                whole = asked and (not fields or len(asked.messages) >= len(filled[fields[0]]))
                fitting = "grpo" if whole else fitting
        names = ", ".join(f'"{printable(str(x)[:40])}"' for x in itertools.islice(filled, 20))
        message = f"objective={self.objective} needs {needs or self.needs}, and "
        message += f"this row has {names}." if names else "this is plain text."
        other = f" For {_FITTING[fitting]}, use objective={fitting}."
        return ValueError(message + other * (fitting != self.objective))

    def _rows(self, reader: Reader, notes: Notes) -> Iterator[tuple[Any, str, float]]:
        if not reader.source.path:
            rows = enumerate(self.example_task(), 1)
            yield from ((row, f"{EXAMPLE_TASK}, row {number}", 0.0) for number, row in rows)
            return
        for done, file in enumerate(reader.files):
            if file.kind in ("text", "untold", "megatron"):
                raise UsageError(f"{file.name}: {self.wrong_kind({})}")
            encoding = reader.source.encoding
            reading = Reading(file, encoding=encoding, notes=notes, prompts=self.unanswered)
            unit = "line" if file.kind in ("json", "table") else "row"
            for number, row in read_rows(reading):
                share = (done + reading.share) / len(reader.files)
                yield row, f"{file.name}, {unit} {number}", share


@dataclass
class Source:
    """One source's examples."""

    label: str
    weight: float
    train: list[Example]
    held_out: dict[str, list[Example]]  # by their label in the logs
    notes: Notes
    copies: int = 0  # left out of training, since their prompts are held out elsewhere


def read_sources(examples: ExampleReader, progress: OnProgress) -> dict[str, Source]:
    """Read all of a config's sources."""
    config, found = examples.config, {}

    def whole(reader: Reader, notes: Notes) -> list[Example]:
        notes.extend(reader.notes.entries() if reader.source.path else ())
        return list(examples.read(reader, notes, progress))

    for name, source in config.named_sources().items():
        reader, notes = Reader(source), Notes()
        others = {config.held_out_label(name, own): x for own, x in reader.held_out().items()}
        train, held_out = whole(reader, notes), {n: whole(x, notes) for n, x in others.items()}
        if not held_out:
            usual = None if source.path else task.HELD_OUT
            fraction = usual if config.val_fraction is None else config.val_fraction
            train, held_out[name] = _split(train, fraction)
        label = reader.label if source.path else EXAMPLE_TASK
        found[name] = Source(label, source.weight, train, held_out, notes)
        notes.tell()
    held = {x.prompt_key for own in found.values() for some in own.held_out.values() for x in some}
    for own in found.values():
        kept = [x for x in own.train if x.prompt_key not in held]
        if not kept:
            raise UsageError(
                f"every prompt of {own.label} is also held out, so none is left to train on. "
                "Hold out other prompts."
            )
        own.train, own.copies = kept, len(own.train) - len(kept)
    return found


def _split(examples: list[Example], fraction: float | None) -> tuple[list[Example], list[Example]]:
    """Hold out the last prompts: by default 1%, or up to 10% if it takes that to have 128."""
    prompts = list(dict.fromkeys(x.prompt_key for x in examples))
    count = max(len(prompts) // 100, min(len(prompts) // 10, 128))
    count = count if fraction is None else round(fraction * len(prompts))
    count = min(max(count, fraction != 0), len(prompts) - 1)
    held = set(prompts[len(prompts) - count :])
    train = [x for x in examples if x.prompt_key not in held]
    return train, [x for x in examples if x.prompt_key in held]
