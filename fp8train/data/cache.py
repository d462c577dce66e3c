"""The token cache: a source's tokens, written once, in memory-mapped shards."""

import functools
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock
import numpy as np

from fp8train.data.encoders import Encoder
from fp8train.data.readers.piece import Piece
from fp8train.data.readers.reader import Reader
from fp8train.errors import UsageError
from fp8train.files import make_folder, write_atomically

log = logging.getLogger(__name__)

VERSION = 1
SHARD_TOKENS = 2**28
ALWAYS_HASHED_BYTES = 2**28  # A larger cache is hashed only if a shard's time has changed.
_BATCH_CHARS = 2**21

OnProgress = Callable[[str, int], None]
"""A callback that gets a source's label, and how many tokens it has given so far."""


@dataclass(frozen=True)
class CacheManifest:
    """A token cache's `manifest.json`: its counts, its layout and its checksum."""

    tokens: int
    documents: int
    skipped: int  # rows with no text
    dtype: str
    shard_tokens: int
    digest: str  # SHA-256 of the tokens: what makes two data sets the same
    written: list[int]  # each shard's modification time, in nanoseconds
    conversations: int = 0  # among the documents


class TokenCache:
    """One source's tokens on disk, read by position from memory-mapped shards."""

    def __init__(self, folder: Path) -> None:
        """Open a cache, or raise if it is not whole."""
        self.folder = folder
        self.manifest = manifest = CacheManifest(
            **json.loads((folder / "manifest.json").read_text())
        )
        self._paths = [_shard_path(folder, index) for index in range(len(manifest.written))]
        stats = [path.stat() for path in self._paths]
        width = np.dtype(manifest.dtype).itemsize
        starts = range(0, manifest.tokens, manifest.shard_tokens)
        sizes = (width * min(manifest.tokens - start, manifest.shard_tokens) for start in starts)
        if any(stat.st_size != size for stat, size in zip(stats, sizes, strict=True)):
            raise ValueError("a shard has the wrong size")
        touched = [stat.st_mtime_ns for stat in stats] != manifest.written
        small = manifest.tokens * width <= ALWAYS_HASHED_BYTES
        if (small or touched) and self._digest() != manifest.digest:
            raise ValueError("a shard has changed")
        # Each map holds a file descriptor, and a large corpus has more shards than we may open.
        self._shard = functools.lru_cache(256)(
            lambda index: np.memmap(self._paths[index], manifest.dtype, "r")
        )

    def __len__(self) -> int:
        return self.manifest.tokens

    def read(self, start: int, stop: int) -> np.ndarray:
        size = self.manifest.shard_tokens
        return np.concatenate(
            [
                self._shard(index)[max(start - index * size, 0) : stop - index * size]
                for index in range(start // size, (stop - 1) // size + 1)
            ]
        ).astype(np.int32)

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for path in self._paths:
            with path.open("rb") as file:
                while block := file.read(2**20):
                    digest.update(block)
        return digest.hexdigest()


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fp8train")


def open_cache(reader: Reader, encoder: Encoder, root: Path, progress: OnProgress) -> TokenCache:
    """Open a source's cache for this encoder, building it first if it is missing or damaged."""
    key = json.dumps([VERSION, reader.fingerprint(), encoder.fingerprint])
    folder = root / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:24]
    if cache := _try_open(folder, encoder):
        return cache
    make_folder(folder.parent, "data.cache_dir")
    (folder.parent / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
    with filelock.FileLock(folder.with_suffix(".lock")):
        if cache := _try_open(folder, encoder):  # Another process built it while we waited.
            return cache
        if folder.exists():
            log.warning(f"the token cache of {reader.label} is not whole; building it again.")
            shutil.rmtree(folder)
        folder.mkdir()
        try:
            manifest = _build(reader, encoder, folder, progress)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        write_atomically(folder / "manifest.json", json.dumps(asdict(manifest), indent=2))
        return TokenCache(folder)


def _try_open(folder: Path, encoder: Encoder) -> TokenCache | None:
    try:
        cache = TokenCache(folder)
    except (OSError, ValueError, TypeError, SyntaxError):  # The last is NumPy's, for a dtype.
        return None
    return cache if cache.manifest.dtype == encoder.dtype.newbyteorder("<").str else None


def _build(reader: Reader, encoder: Encoder, folder: Path, progress: OnProgress) -> CacheManifest:
    dtype = encoder.dtype.newbyteorder("<")
    digest = hashlib.sha256()
    tokens = documents = skipped = conversations = 0
    for batch in _batches(reader.pieces()):
        with_text = [piece for piece in batch if piece.characters]
        skipped += len(batch) - len(with_text)
        documents += sum(piece.last for piece in with_text)
        conversations += sum(bool(piece.messages) for piece in with_text)
        ids = encoder.encode(with_text).astype(dtype, copy=False)
        digest.update(ids.data)
        while len(ids):
            index, used = divmod(tokens, SHARD_TOKENS)
            part, ids = np.split(ids, [SHARD_TOKENS - used])
            with _shard_path(folder, index).open("ab") as shard:
                shard.write(part.data)
            tokens += len(part)
        progress(reader.label, tokens)
    if not tokens:
        rows = f": all {skipped:,} of its rows or files are empty" if skipped > 1 else ""
        raise UsageError(f"{reader.label} holds no text{rows}. Check the path and text_field.")
    written = []
    for path in sorted(folder.glob("*.bin")):
        with path.open("ab") as shard:
            os.fsync(shard.fileno())
        written.append(path.stat().st_mtime_ns)
    return CacheManifest(
        tokens,
        documents,
        skipped,
        dtype.str,
        SHARD_TOKENS,
        digest.hexdigest(),
        written,
        conversations,
    )


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += piece.characters + 64  # A row costs memory even when it is empty.
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch


def _shard_path(folder: Path, index: int) -> Path:
    return folder / f"{index:06d}.bin"
