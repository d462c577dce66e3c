"""Opens the token caches of all the sources in a config."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fp8train.config.data import DataConfig
from fp8train.data.cache.build import CacheBuilder, OnProgress
from fp8train.data.cache.released import open_released
from fp8train.data.cache.tokens import TokenCache
from fp8train.data.encoders import Encoder, NeedsPacking, needs_packing
from fp8train.data.held_out import documents_of
from fp8train.data.notes import Notes
from fp8train.data.readers.reader import Reader
from fp8train.data.tokenizer import Tokenizer
from fp8train.errors import UsageError, warn
from fp8train.files import default_cache_dir
from fp8train.parallel.cluster.group import current_group

SourceKey = tuple[str, bool]
"""A source's name, and whether its held-out data is meant. Further sets have longer names."""

Caches = tuple[Encoder, dict[SourceKey, TokenCache]]


@dataclass(frozen=True)
class Begun:
    """The recorded data of a run that has begun, which a resume must find again."""

    digests: Mapping[SourceKey, str]  # of its caches. Empty for a parent run: a child may differ.
    packed: bool
    tokenizer: str | None = None  # its fingerprint
    as_cut: frozenset[str] = frozenset()  # the digests of caches that were split by position alone

    def has(self, caches: Mapping[SourceKey, TokenCache]) -> bool:
        """Whether these caches hold those tokens."""
        return all(x.manifest.digest.startswith(self.digests.get(k, "")) for k, x in caches.items())


class Sources:
    """A config's sources. It checks every path at once, and reads nothing until `open`."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        vocabulary: int | None = None,
        progress: OnProgress = lambda doing, tokens, share: None,
    ) -> None:
        self.config, self.progress = config, progress
        named = config.named_sources()
        self.readers = {(name, False): Reader(source) for name, source in named.items()}
        self.held_out: dict[str, dict[str, str]] = {}  # each source's sets: their labels, by key
        for name in named:
            labels = self.held_out.setdefault(name, {})
            for own, reader in self.readers[name, False].held_out().items():
                key = f"{name}/{own}" if labels else name
                self.readers[key, True], labels[key] = reader, config.held_out_label(name, own)
        self._root = Path(config.cache_dir or default_cache_dir()).expanduser()
        self.encoder = functools.cache(
            lambda packed: Encoder(config, tokenizer, vocabulary, packed=packed)
        )
        self._opened: Caches | None = None

    def open(self, begun: Begun | None = None) -> Caches:
        """Return the encoder and each reader's cache, built if need be, and log their notes.

        A run that has `begun` under a release which read its files differently keeps its old cache.
        """
        self._opened = self._opened or self._open(begun)
        return self._opened

    def longest_conversation(self) -> int:
        """Return the length of the longest document that is scored only in part."""
        tables = (
            x for own in self.open()[1].values() if own.manifest.masked for x in self.documents(own)
        )
        return max((int(x["length"][x["prompted"]].max(initial=0)) for x in tables), default=0)

    def documents(self, cache: TokenCache) -> Iterator[np.ndarray]:
        """Yield the list of documents in one of the caches, a block at a time."""
        encoder = self.open()[0]
        return documents_of(cache, None if encoder.packed else [*encoder.tokenizer.end, -1][0])

    def _open(self, begun: Begun | None) -> Caches:
        kept = self._released(begun) if begun and begun.digests else None
        if not all(current_group().gather(bool(kept))):
            return self._tell(self._current())
        assert kept and begun
        # Several processes could not all go on after one's refusal, and a large corpus takes hours.
        how = "may have read"
        if current_group().count == 1 and all(cache.is_small for cache in kept[1].values()):
            how = "read"
            with contextlib.suppress(UsageError):
                if begun.has((current := self._current())[1]):
                    return self._tell(current)
        warn(
            f"this run began under an earlier release, which {how} its rows differently. It goes "
            f"on from its old cache, so keep {next(iter(kept[1].values())).folder}."
        )
        return kept

    def notes(self, key: SourceKey, cache: TokenCache) -> Notes:
        """Return the notes on all that one reader has skipped."""
        return Notes([*self.readers[key].notes.entries(), *cache.manifest.notes])

    def _current(self) -> Caches:
        """Open this release's caches. By default, one conversation has all of them packed."""
        group, packed = current_group(), self.config.pack

        @functools.cache
        def builders(packed: bool) -> dict[SourceKey, CacheBuilder]:
            how = (self.encoder(packed), self._root, self.config.workers, self.progress)
            return {key: CacheBuilder(reader, *how) for key, reader in self.readers.items()}

        def needs_it() -> bool:
            if all(builder.existing() for builder in builders(False).values()):
                return False
            with contextlib.suppress(UsageError):  # Text needs no chat template that works.
                found = (builder.existing() for builder in builders(True).values())
                if any(cache and cache.manifest.masked for cache in found):
                    return True
            # A look at each source, so that a large text is not tokenized in both forms. A lone
            # one on the Hub is spared the download: its first chunk finds out as soon.
            first, *others = readers = self.readers.values()
            if first.on_hub and not others:
                return False
            heads = (next(x.pieces(Notes()), None) for x in readers if not x.is_plain_text)
            return any(map(needs_packing, filter(None, heads)))

        if not (group.decide(needs_it) if packed is None else packed):
            try:
                return self.encoder(False), {k: x.open() for k, x in builders(False).items()}
            except NeedsPacking:
                if packed is False:
                    raise
        return self.encoder(True), {key: x.open() for key, x in builders(True).items()}

    def _released(self, begun: Begun) -> Caches | None:
        """Open the caches of an earlier release, if the run has begun on those."""
        if self.config.pack not in (None, begun.packed):
            return None
        encoder = self.encoder(begun.packed)
        found = {key: open_released(x, encoder, self._root) for key, x in self.readers.items()}
        caches = {key: cache for key, cache in found.items() if cache}
        return (encoder, caches) if caches == found and begun.has(caches) else None

    def _tell(self, opened: Caches) -> Caches:
        for key, cache in opened[1].items():
            if self.readers[key].source.path:  # The default corpus is not the user's to repair.
                self.notes(key, cache).tell()
            if cache.manifest.largest[0] >= opened[0].tokenizer.size:
                warn(
                    f"{self.readers[key].label} has tokens that the tokenizer lacks. For generate "
                    "and export to work, set data.tokenizer to the one that made them."
                )
        return opened
