"""The config's `data` section."""

import dataclasses
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from fp8train.config.limits import Length, Tokens
from fp8train.config.parse import Positive, Range, Share
from fp8train.errors import UsageError

Format = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "megatron"]
_OF_ONE_SOURCE = (
    *("path", "val_path", "max_tokens"),
    *("subset", "split", "val_split", "revision", "files"),
)
_INHERITED = ("text_field", "encoding", "format")


@dataclass(frozen=True)
class DataSource:
    """Where some data is, and how to read it."""

    path: str | None = None
    val_path: str | None = None
    text_field: str | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    val_split: str | None = None
    files: str | None = None  # a glob within a Hub data set
    max_tokens: Tokens | None = None
    format: Format | None = None

    @property
    def has_own_held_out(self) -> bool:
        """Whether its held-out data is named, and not cut from its end."""
        return bool(self.val_path or self.val_split)


@dataclass(frozen=True)
class WeightedSource(DataSource):
    """One source of a mixture."""

    weight: Positive = 1.0


@dataclass(frozen=True)
class DataConfig(DataSource):
    """One source or a mixture, and how text becomes rows of tokens."""

    sources: dict[str, WeightedSource] = field(default_factory=dict)
    tokenizer: str = "bytes"
    val_fraction: Share | None = None
    cache_dir: str | None = None
    pack: bool | None = None  # by default, if a source holds conversations
    fill: Length | None = None  # tokens, beyond which a packed row takes no further document
    chat_template: str | None = None
    special_tokens: Literal["text", "tokens"] | None = None  # by default, text in a message only
    workers: Annotated[int, Range(lambda n: 1 <= n <= 1024, "from 1 to 1,024")] | None = None

    def __post_init__(self) -> None:
        for key in _OF_ONE_SOURCE:
            if self.sources and getattr(self, key) is not None:
                raise UsageError(
                    f"data.{key} describes a single source, but data.sources is set too. "
                    f"Pass data.{key}=null, and set data.sources.NAME.{key}."
                )
        for name, source in self.sources.items():
            if source.path is None:
                raise UsageError(f"source {name} has no path. Pass data.sources.{name}.path=...")

    def named_sources(self) -> dict[str, WeightedSource]:
        """The sources in order of name, whichever way they were given."""
        if not self.sources:
            own = {key.name: getattr(self, key.name) for key in dataclasses.fields(DataSource)}
            return {"data": WeightedSource(**own)}
        return {
            name: replace(own, **{x: getattr(own, x) or getattr(self, x) for x in _INHERITED})
            for name, own in sorted(self.sources.items())
        }
