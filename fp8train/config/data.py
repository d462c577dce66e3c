"""The config's `data` section. `configs/data/default.yaml` says what each key means."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from fp8train.config.keys import BY_EFFECT, FITTED, HARMLESS, PER_HOST, SHARED, annotations, marked
from fp8train.config.limits import Length, TokenCount
from fp8train.config.parse import Positive, Share, between
from fp8train.errors import UsageError

FileFormat = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "megatron"]
_Location = Annotated[str | None, BY_EFFECT, PER_HOST]
_Selector = Annotated[str | None, BY_EFFECT]


@dataclass(frozen=True)
class DataSource:
    """Where some data is, and how to read it."""

    path: _Location = None
    val_path: Annotated[str | dict[str, str] | None, BY_EFFECT, PER_HOST] = None
    text_field: Annotated[_Selector, SHARED] = None
    encoding: Annotated[_Selector, SHARED] = None
    subset: _Selector = None
    split: _Selector = None
    revision: _Selector = None
    val_split: _Selector = None
    files: _Selector = None  # a glob within a Hub data set
    max_tokens: Annotated[TokenCount | None, BY_EFFECT] = None
    format: Annotated[FileFormat | None, BY_EFFECT, SHARED] = None

    @property
    def has_own_held_out(self) -> bool:
        """Whether its held-out data is named, and not cut from its end."""
        return bool(self.val_path or self.val_split)

    @property
    def held_out_paths(self) -> dict[str, str | None]:
        """The path of each set that it holds out by name. A lone one has the name ""."""
        if isinstance(self.val_path, dict) and self.val_path:
            return dict(sorted(self.val_path.items()))
        return {"": self.val_path or None} if self.has_own_held_out else {}  # type: ignore[dict-item]


@dataclass(frozen=True)
class WeightedSource(DataSource):
    """One source of a mixture."""

    weight: Positive = 1.0


@dataclass(frozen=True)
class DataConfig(DataSource):
    """One source or a mixture, and how text becomes rows of tokens."""

    sources: Annotated[dict[str, WeightedSource], BY_EFFECT] = field(default_factory=dict)
    tokenizer: Annotated[str, BY_EFFECT, PER_HOST] = "bytes"
    val_fraction: Annotated[Share | None, BY_EFFECT] = None
    cache_dir: Annotated[str | None, HARMLESS, PER_HOST] = None
    pack: Annotated[bool | None, BY_EFFECT] = None
    fill: Annotated[Length | None, FITTED] = None
    chat_template: _Location = None
    special_tokens: Annotated[Literal["text", "tokens"] | None, BY_EFFECT] = None
    workers: Annotated[Annotated[int, between(1, 1024)] | None, HARMLESS, PER_HOST] = None

    def __post_init__(self) -> None:
        for key in annotations(DataSource) if self.sources else ():
            if getattr(self, key) is not None and key not in marked(DataSource, SHARED):
                raise UsageError(
                    f"data.{key} describes a single source, but data.sources is set too. "
                    f"Pass data.{key}=null, and set data.sources.NAME.{key}."
                )
        for name, source in self.sources.items():
            if source.path is None:
                raise UsageError(f"source {name} has no path. Pass data.sources.{name}.path=...")

    def held_out_label(self, source: str, held_out: str) -> str:
        """What follows `val_loss/` in the logs, for one of a source's `held_out_paths`."""
        return f"{source}/{held_out}" if held_out and self.sources else held_out or source

    def named_sources(self) -> dict[str, WeightedSource]:
        """The sources in order of name, whichever way they were given."""
        if not self.sources:
            values = {key: getattr(self, key) for key in annotations(DataSource)}
            return {"data": WeightedSource(**values)}
        shared = marked(DataSource, SHARED)
        return {
            name: replace(own, **{x: getattr(own, x) or getattr(self, x) for x in shared})
            for name, own in sorted(self.sources.items())
        }
