"""Finds the files that a data URL names in an object store."""

import os
import re
from pathlib import Path

import filelock

from fp8train.data.notes import Notes
from fp8train.data.readers.data_file import DataFile, key_of
from fp8train.data.readers.locate import is_litter, kind_of, without_paperwork
from fp8train.errors import UsageError
from fp8train.files import make_folder
from fp8train.stores.store import Store, in_parallel
from fp8train.stores.urls import cached_at, check_url, is_inner

_PART_BYTES = 2**24
_OF_SAVED_SETS = ("state.json", "dataset_dict.json")  # `splits_in` reads them from the cache.


class StoredFiles:
    """The objects of a file's, a folder's or a glob's URL, chosen as local files would be.

    `found` has each one's path within `folder`, in a fixed order.
    """

    def __init__(self, url: str, notes: Notes | None = None) -> None:
        check_url("the data", url)
        self._notes, url = notes or Notes(), url.rstrip("/")
        scheme, _, rest = url.partition("://")
        self.folder, self._listed = url, Store(url).list()
        self.is_folder = bool(self._listed) and "" not in self._listed
        names = self._wanted(list(self._listed)) if self.is_folder else []
        if not self.is_folder and "/" in rest:
            names = self._matches(scheme, rest)
        self.found = sorted(map(Path, names))
        if self.is_folder:
            self.found = without_paperwork(self.found, self._notes)
        if not self.found:
            raise UsageError(f"{url} holds no files. Give the URL of a file, a folder or a glob.")

    def data_files(self, format: str | None) -> dict[Path, DataFile]:
        """Describe the files, which are read by ranges. Megatron's pairs are downloaded."""
        for path in map(Path, self._listed if self.is_folder else ()):
            if path.name in _OF_SAVED_SETS and is_inner(str(path)):
                self.download(path)
        paths = dict.fromkeys(x.with_suffix(".bin") if self._is_pair(x) else x for x in self.found)
        return {path: self._data_file(path, format) for path in paths}

    def download(self, path: Path) -> Path:
        """Return the cache's copy of one file, which is fetched if it has changed."""
        size, version = self._listed[str(path)]
        copy, store = cached_at(self.folder, "data") / path, Store(self.folder)
        make_folder(copy.parent, "XDG_CACHE_HOME")
        # The token cache goes by a file's time, so that stands for the object's version.
        stamp, partial = int(key_of(size, version)[:7], 16), copy.with_name(f".{copy.name}.partial")

        def fetch(start: int) -> None:
            with partial.open("r+b") as file:
                file.seek(start)
                file.write(store.read(str(path), start, min(start + _PART_BYTES, size)))

        with filelock.FileLock(partial.with_suffix(".lock")):
            if not (copy.exists() and copy.stat().st_mtime == stamp):
                partial.write_bytes(b"")
                in_parallel(fetch, range(0, size, _PART_BYTES))
                os.utime(partial, (stamp, stamp))
                partial.replace(copy)
        return copy

    def _data_file(self, path: Path, format: str | None) -> DataFile:
        if format == "megatron" or (not format and self._is_pair(path)):
            if self._is_pair(path):
                self.download(path.with_suffix(".idx"))
            return DataFile.local(self.download(path), "megatron")
        kind = kind_of(Path(url := f"{self.folder}/{path}"), format)
        kind = "untold" if kind == "text" and not format else kind
        size, version = self._listed[str(path)]
        return DataFile(url, kind, size, [url, size, version], url)

    def _is_pair(self, path: Path) -> bool:
        both = (str(path.with_suffix(suffix)) for suffix in (".bin", ".idx"))
        return path.suffix in (".bin", ".idx") and all(name in self._listed for name in both)

    def _matches(self, scheme: str, rest: str) -> list[str]:
        """Find one file, Megatron's pair by its prefix, or what a glob matches."""
        from fsspec.utils import glob_translate

        single = self._listed.get("")
        fixed = rest if single else re.split(r"[*?[]", rest)[0]
        top = fixed.rpartition("/")[0]
        self.folder, pattern = f"{scheme}://{top}", rest[len(top) + 1 :]
        if single and not pattern.endswith((".bin", ".idx")):  # Its folder may be vast.
            self._listed = {pattern: single}
        else:
            self._listed = Store(self.folder).list()
        for name in (pattern, f"{pattern}.idx"):
            if name in self._listed:
                return [name]
        matches = re.compile(glob_translate(pattern)).fullmatch
        inside = (
            x for x in self._listed if any(map(matches, map(str, [x, *Path(x).parents[:-1]])))
        )
        return self._wanted(list(inside))

    def _wanted(self, names: list[str]) -> list[str]:
        """Leave out hidden and temporary files, run folders, and names that no file could have."""
        runs = {x.removesuffix("config.yaml") for x in names if Path(x).name == "config.yaml"}
        runs = {x for x in runs if f"{x}metrics.jsonl" in self._listed}
        runs |= {x[1] for name in names if (x := re.fullmatch(r"(.*/|)index/[0-9]{6}-.*", name))}
        for folder in sorted(runs):
            self._notes.add("skipped # folder(s) of a cache or a run", f"{self.folder}/{folder}")
        wanted = []
        for name in (name for name in names if not name.startswith(tuple(runs))):
            if is_inner(name) and not any(map(is_litter, name.split("/"))):
                wanted.append(name)
            else:
                where = f"{self.folder}/{name}"
                self._notes.add("skipped # hidden or temporary file(s) or folder(s)", where)
        return wanted
