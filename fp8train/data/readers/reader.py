"""Turns one data source, local, in a store or on the Hub, into a list of files."""

import dataclasses
import functools
import itertools
from collections.abc import Generator
from pathlib import Path
from typing import Any

from fp8train.config.data import DataSource
from fp8train.data.notes import Notes
from fp8train.data.readers.batches import BINARY, read_batches, read_rows
from fp8train.data.readers.columnar_rows import count_parquet_rows
from fp8train.data.readers.data_file import DataFile, Reading
from fp8train.data.readers.decoding import BinaryFile
from fp8train.data.readers.hub_datasets import list_split
from fp8train.data.readers.in_store import StoredFiles
from fp8train.data.readers.locate import expanded, find_files, is_hub_name, kind_of
from fp8train.data.readers.piece import Piece
from fp8train.data.readers.records import NO_TEXT
from fp8train.data.readers.splits import files_of_split, splits_in
from fp8train.errors import UsageError, suggest, warn
from fp8train.stores.urls import cached_at, in_store


class Reader:
    """The files of one source. It checks its settings at once, but asks the Hub only on demand."""

    def __init__(self, source: DataSource) -> None:
        self.source, self.notes = source, Notes()  # of the files that are left out
        self.on_hub = source.path is not None and is_hub_name(source.path)
        self.is_remote = self.on_hub or in_store(source.path)
        self.label = source.path or "Python's standard library"
        try:  # This also refuses a codec that gives no text, such as "zip".
            b"x".decode(source.encoding or "utf-8", "ignore")
        except LookupError:
            raise UsageError(
                f"data.encoding={source.encoding} is not known. Use a name such as utf-8, cp1251 "
                "or shift_jis."
            ) from None
        if self.on_hub:
            if source.format == "megatron":
                raise UsageError(f"format=megatron is for local files. Download {source.path}.")
            return
        self._where = "in a store" if self.is_remote else "local"
        self._folder, self._by_path = self._find()
        self.found = list(self._by_path.values())  # in any split
        for key in ("subset", "revision", "files"):
            if getattr(source, key):
                raise UsageError(
                    f"{key}={getattr(source, key)} chooses within a Hub data set, but "
                    f"{self.label} is {self._where}. Drop it, and name the files in the path."
                )
        self.files = self._local_split()
        if source.text_field and self.is_plain_text:
            warn(f"text_field has no effect on {self.label}, which is plain text.")

    @functools.cached_property
    def files(self) -> list[DataFile]:
        listing = functools.partial(list_split, self.source)
        return files_of_split(self.source.split, listing, self._count)

    @property
    def is_plain_text(self) -> bool:
        return not self.on_hub and all(file.kind in ("text", "untold") for file in self.files)

    def held_out(self) -> dict[str, "Reader"]:
        """Return the reader of each set that `val_path` or `val_split` names."""
        paths = self.source.held_out_paths.items()
        return {name: self._held_out(path or self.source.path or "") for name, path in paths}

    def _held_out(self, path: str) -> "Reader":
        source = self.source
        own = DataSource(path or None, text_field=source.text_field, encoding=source.encoding)
        if not is_hub_name(path):
            format = source.format if kind_of(Path(path)) == "text" else None
            return Reader(dataclasses.replace(own, split=source.val_split, format=format))
        if path == source.path:
            own = dataclasses.replace(own, subset=source.subset, revision=source.revision)
        return Reader(dataclasses.replace(own, split=source.val_split or "validation"))

    def home(self) -> list[Any]:
        """Return the source's place and how it is read. Sources with one home share a cache."""
        source, place = self.source, self.source.path
        if not self.is_remote:  # It is the deepest folder that holds all that the path names.
            named = expanded(source.path).absolute()
            place = str(next(x for x in (named, *named.parents) if x.is_dir()).resolve())
        return [place, source.text_field, source.encoding]

    def fingerprint(self) -> list[Any]:
        """Return all that this source's index in the cache depends on. It reads no file."""
        source = self.source
        hub = [source.subset, source.split, source.revision, source.files, source.format]
        return [hub if self.on_hub else [file.key for file in self.files], source.max_tokens]

    def reading(self, file: DataFile, downloads: Path | None = None) -> Reading:
        return Reading(file, self.source.text_field, self.source.encoding, downloads)

    def pieces(self, notes: Notes) -> Generator[Piece]:
        """Yield the source's pieces in order, in this process."""
        for reading in map(self.reading, self.files):
            try:
                for batch in read_batches(reading):
                    yield from batch(notes)
            finally:
                notes.extend(reading.notes.entries())

    def refusal_of_nothing(self, notes: Notes) -> UsageError:
        """Return the error for a source that has given no token."""
        if self.files and notes.count(BINARY) == len(self.files):
            return BinaryFile.named(self.files[0].name)
        if most := self.source.max_tokens:
            label = f"{self.label} holds no text, or no whole conversation, in its first {most:,}"
            return UsageError(f"{label} tokens. Check the path, or raise max_tokens.")
        lone = notes.count(NO_TEXT) == 1 and len(notes.entries()) == 1
        causes = "".join(f"; {line}" for line in notes.lines() if not lone)
        return UsageError(
            f"{self.label} holds no text, and so has no document{causes}. "
            "Check the path and text_field."
        )

    def _count(self, file: DataFile, enough: int) -> int:
        """Count a file's rows. It may stop at `enough`."""
        if file.kind == "megatron":
            raise UsageError(f"a split cannot slice Megatron's {file.name}. Use max_tokens.")
        if file.kind == "parquet":
            return count_parquet_rows(self.reading(file))
        if file.kind in ("text", "untold"):
            return 1
        return sum(1 for _ in itertools.islice(read_rows(self.reading(file)), enough))

    def _find(self) -> tuple[Path | None, dict[Path, DataFile]]:
        """Return the folder that the source is, if it is one, and its files by their paths."""
        path = self.source.path
        if path and in_store(path):
            stored = StoredFiles(path, self.notes)
            folder = cached_at(stored.folder, "data")  # It lends the files local paths.
            files = {folder / name: x for name, x in stored.data_files(self.source.format).items()}
            return folder if stored.is_folder else None, files
        files = {file: self._local(file) for file in find_files(path, self.notes)}
        return expanded(path) if path and expanded(path).is_dir() else None, files

    def _local_split(self) -> list[DataFile]:
        """List the files of `source.split`: by default "train", or else the only split."""
        asked, folder, files = self.source.split, self._folder, self._by_path
        if not folder:
            if asked:
                raise UsageError(
                    f"split={asked} chooses within a folder or a Hub data set, and {self.label} "
                    f"is {self._where}, and no folder. Drop it, and name the files in the path."
                )
            return self.found
        splits = splits_in(folder, list(files))

        def listing(name: str) -> tuple[list[DataFile], None]:
            if name not in splits:
                raise UsageError(f'{self.label} has no split "{name}". {suggest(name, splits)}')
            return [files[path] for path in splits[name]], None

        if not asked and len(splits) == 1:
            return listing(*splits)[0]
        for name in () if asked else sorted(splits.keys() - {"train"}):
            phrase = f'left out # file(s) of the split "{name}" (data.val_split holds it out)'
            self.notes.add(phrase, *(files[x].name for x in splits[name]), count=len(splits[name]))
        return files_of_split(asked, listing, self._count)

    def _local(self, path: Path) -> DataFile:
        """Describe a file. Its kind is "untold" if it is text only for want of another sign."""
        kind = kind_of(path, self.source.format)
        return DataFile.local(path, "untold" if kind == "text" and not self.source.format else kind)
