"""Reads a source's tokens as one sequence, through the index that says where they lie."""

import functools
import hashlib
import json
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.errors import Failure
from fp8train.files import flush, write_atomically

ALWAYS_HASHED_BYTES = 2**28  # A larger cache is hashed only if a file's time has changed.

EXTENT = np.dtype([("stop", "<i8"), ("offset", "<i8"), ("blob", "<i4"), ("width", "<i4")])
"""A stretch of tokens: where it ends in the sequence, where it lies, and each token's bytes."""

_HASHED_TOKENS = 2**20  # at a time


@dataclass(frozen=True)
class CacheManifest:
    """A source's counts, and its checksum."""

    tokens: int
    documents: int
    skipped: int  # rows with no text
    dtype: str
    digest: str  # SHA-256 of the tokens as `dtype`: what makes two data sets the same
    conversations: int = 0  # among the documents
    masked: int = 0  # documents that are scored only in part, conversations included
    largest: Sequence[Any] = (0, "")  # its largest token id, and the row that has it
    notes: list[dict[str, Any]] = field(default_factory=list)


class TokenCache:
    """One source's tokens on disk, read by position. They lie in `blobs`, files of `folder`."""

    def __init__(
        self, folder: Path, manifest: CacheManifest, blobs: list[str], extents: np.ndarray
    ) -> None:
        self.folder, self.manifest, self._blobs, self._extents = folder, manifest, blobs, extents
        self._stops = np.ascontiguousarray(extents["stop"])
        # A large corpus has more files than we may keep open.
        self._blob = functools.lru_cache(256)(lambda index: _OpenFile(folder / blobs[index]))

    @classmethod
    def open(cls, index: Path) -> "TokenCache | None":
        """Open what `save` wrote. None if that is gone, or if a file of it may have changed."""
        try:
            stored = json.loads(index.read_bytes())
            table = index.with_suffix(".extents").read_bytes()
            if stored.pop("seal") != _seal(stored, table):
                return None
            manifest, extents = CacheManifest(**stored["manifest"]), np.frombuffer(table, EXTENT)
            cache = cls(index.parent, manifest, list(stored["blobs"]), extents)
            changed = cache.stamps() != stored["blobs"] or (cache.is_small and cache.has_changed())
        except (OSError, ValueError, KeyError, AttributeError, Failure):
            return None
        return None if changed else cache

    def save(self, index: Path) -> None:
        """Put the tokens on the disk, and then write their index."""
        for name in self._blobs:
            flush(self.folder / name)
        stored, table = {"manifest": asdict(self.manifest), "blobs": self.stamps()}, self._extents
        index.with_suffix(".extents").write_bytes(table.tobytes())
        write_atomically(index, json.dumps(stored | {"seal": _seal(stored, table.tobytes())}))

    def __len__(self) -> int:
        return self.manifest.tokens

    @property
    def is_small(self) -> bool:
        return len(self) * np.dtype(self.manifest.dtype).itemsize <= ALWAYS_HASHED_BYTES

    def read(self, start: int, stop: int) -> np.ndarray:
        found, at = np.empty(stop - start, np.int32), start
        index = int(self._stops.searchsorted(start, "right"))
        while at < stop:
            end, offset, blob, width = self._extents[index].item()
            first, count = int(self._stops[index - 1]) if index else 0, min(end, stop) - at
            content = self._blob(blob).read(offset + (at - first) * width, count * width)
            found[at - start : at - start + count] = np.frombuffer(content, f"<u{width}")
            at, index = at + count, index + 1
        return found

    def scan(self, size: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield all tokens, `size` at a time, each time with the position of the first."""
        return ((at, self.read(at, min(at + size, len(self)))) for at in range(0, len(self), size))

    def only(self, edges: np.ndarray) -> "Span":
        """Join the stretches that start and stop at `edges` into one span, without copying."""
        bounds = np.union1d(edges, self._stops)
        inside = edges.searchsorted(bounds[:-1], "right") % 2 == 1
        firsts, lengths = bounds[:-1][inside], np.diff(bounds)[inside]
        index = self._stops.searchsorted(firsts, "right")
        extents = self._extents[index]
        extents["offset"] += (firsts - np.append(0, self._stops)[index]) * extents["width"]
        extents["stop"] = lengths.cumsum()
        digest = hashlib.sha256(self.manifest.digest.encode() + edges.tobytes()).hexdigest()
        manifest = replace(self.manifest, tokens=int(lengths.sum()), digest=digest)
        return Span(TokenCache(self.folder, manifest, self._blobs, extents), 0, manifest.tokens)

    def stamps(self) -> dict[str, list[int]]:
        """Return each blob's size and modification time."""
        stats = ((name, (self.folder / name).stat()) for name in self._blobs)
        return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats}

    def has_changed(self) -> bool:
        """Read all tokens, and say whether they differ from the manifest's digest."""
        digest = hashlib.sha256()
        for _, tokens in self.scan(_HASHED_TOKENS):
            digest.update(tokens.astype(self.manifest.dtype).data)
        return digest.hexdigest() != self.manifest.digest


@dataclass(frozen=True)
class Span:
    """The tokens of a cache from `start` up to `stop`."""

    cache: TokenCache
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


class _OpenFile:
    """A file that is read by position, and closed with its last reference."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, size: int) -> bytes:
        if len(content := os.pread(self._descriptor, size, offset)) < size:
            raise Failure(f"the token cache's {self._path} was cut short. Run the command again.")
        return content


def _seal(stored: dict[str, Any], table: bytes) -> str:
    return hashlib.sha256(json.dumps(stored).encode() + table).hexdigest()
