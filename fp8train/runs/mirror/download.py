"""Fetches a mirror's files into a folder, and checks each part against its MD5."""

import itertools
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

from fp8train.files import flush
from fp8train.runs.checkpoint.manifest import Damaged
from fp8train.runs.mirror.index import Blob, Files, blobs_of
from fp8train.stores.store import Absent, Store, in_parallel, md5
from fp8train.tracking.console import progress

_QUIET_PARTS = 64  # Fewer come too fast for a progress bar.


class BadFile(Damaged):
    """A file in the store is not as it was written."""

    def __init__(self, name: str, how: str) -> None:
        super().__init__(f"{name} {how}")
        self.name = name


def download(store: Store, files: Files, folder: Path) -> None:
    """Make `folder` hold just these files. Raises `BadFile`.

    The parts that an interrupted download has left there are not fetched again.
    """
    folder.mkdir(parents=True, exist_ok=True)
    wanted = {folder / x for name in files for x in (Path(name), *Path(name).parents)}
    for path in set(folder.rglob("*")) - wanted:
        remove(path)
    parts: list[tuple[str, int, Blob]] = []
    for name, blobs in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
        *starts, size = itertools.accumulate((blob.size for blob in blobs), initial=0)
        if (folder / name).stat().st_size > size:
            os.truncate(folder / name, size)
        parts += [(name, start, blob) for start, blob in zip(starts, blobs, strict=True)]

    def fetch(part: tuple[str, int, Blob]) -> None:
        _fetch(store, folder, *part)
        advance()

    quiet = len(parts) <= _QUIET_PARTS
    with nullcontext(lambda: None) if quiet else progress("parts fetched", len(parts)) as advance:
        in_parallel(fetch, parts)
    for path in folder.rglob("*"):
        flush(path)


def size_of(files: Files) -> int:
    return sum(blob.size for blob in blobs_of(files))


def inside(files: Files, *tops: str) -> Files:
    """Select the files that have one of these names, or lie in a folder that has."""
    return {name: blobs for name, blobs in files.items() if name.split("/")[0] in tops}


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _fetch(store: Store, folder: Path, name: str, start: int, blob: Blob) -> None:
    with (folder / name).open("r+b") as file:
        if os.fstat(file.fileno()).st_size >= start + blob.size:
            file.seek(start)
            if md5(file.read(blob.size)) == blob.md5:
                return
        try:
            content = store.read(blob.name)
        except Absent:
            raise BadFile(name, "is missing") from None
        if (len(content), md5(content)) != (blob.size, blob.md5):
            raise BadFile(name, "does not match its checksum")
        file.seek(start)
        file.write(content)
