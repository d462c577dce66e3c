"""A mirror's index: the one object that says what the mirror holds. Writing it commits a copy.

No object is ever changed. A job is one start of the run. It has a higher number than the jobs
before it, and writes only under its own name, so what a displaced job writes is never read.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp8train.errors import Failure, UsageError
from fp8train.runs.folder import CONTENTS
from fp8train.stores.store import Absent, Store, md5
from fp8train.stores.urls import is_inner

MIRROR_FORMAT = 1
JOB = r"[0-9]{6}-[0-9a-f]{8}"
BLOB = re.compile(rf"files/(?:run|step-[0-9]+)\.([0-9a-f]{{32}})\.{JOB}")
_INDEX = re.compile(rf"index/{JOB}\.[0-9]{{9}}\.[0-9a-f]{{32}}")
_ANSWER_SECONDS = 20


class Blob(NamedTuple):
    """One object: a file, or a part of a large one. Its name holds its MD5."""

    name: str
    size: int

    @property
    def md5(self) -> str:
        return self.name.split(".")[1]


Files = dict[str, list[Blob]]
"""Each file's parts, by its path."""


class MirroredCheckpoint(NamedTuple):
    """A checkpoint that is whole in the mirror."""

    mark: str  # tells it from any other of the same step: see `mark_of`
    kept: bool  # whether it is kept for good
    files: Files


@dataclass(frozen=True)
class MirrorIndex:
    """What a mirror holds."""

    run: str = ""  # a random name, which the run's folder knows too
    rollbacks: list[int] = field(default_factory=list)  # the steps that the guard went back to
    files: Files = field(default_factory=dict)  # all but the checkpoints
    checkpoints: dict[int, MirroredCheckpoint] = field(default_factory=dict)
    name: str = field(default="", compare=False)  # of its object. Empty if there is none.

    @property
    def newest(self) -> int:
        """The step of the newest checkpoint, or -1."""
        return max(self.checkpoints, default=-1)

    @property
    def job(self) -> str:
        return job_of(self.name)

    def blobs(self) -> Iterator[Blob]:
        for files in (self.files, *(x.files for x in self.checkpoints.values())):
            yield from blobs_of(files)


def blobs_of(files: Files) -> Iterator[Blob]:
    return (blob for blobs in files.values() for blob in blobs)


def job_of(index_name: str) -> str:
    return index_name.removeprefix("index/").partition(".")[0]


def index_names(store: Store) -> list[str]:
    """List the indices, newest last. It is the first request, so it waits only briefly."""
    return sorted(filter(_INDEX.fullmatch, store.list("index", _ANSWER_SECONDS)))


def read_index(store: Store) -> MirrorIndex:
    """Read the newest index that is whole. An empty one stands for a mirror that has none."""
    tried = None
    while (names := index_names(store)) != tried:  # A job may replace one as it is read.
        for name in reversed(tried := names):
            try:
                if md5(content := store.read(name)) == name.rpartition(".")[2]:
                    return parse_index(content, name, store.url)
            except Absent:
                break
        if not names:
            return MirrorIndex()
    raise Failure(f"the index of {store.url} is damaged. Restore it, or choose another mirror.")


def encoded(index: MirrorIndex) -> bytes:
    values = vars(index) | {"format_version": MIRROR_FORMAT}
    return json.dumps({key: x for key, x in values.items() if key != "name"}).encode()


def write_index(store: Store, index: MirrorIndex, job: str, serial: int) -> str:
    """Write a job's next index, and return its name."""
    content = encoded(index)
    store.write(name := f"index/{job}.{serial:09d}.{md5(content)}", content)
    return name


def parse_index(content: bytes, name: str, url: str) -> MirrorIndex:
    """Check an index, whose names must lead nowhere but to a run's own files."""
    try:
        values = json.loads(content)
        if (version := values["format_version"]) > MIRROR_FORMAT:
            raise UsageError(
                f"{url} has format version {version}, and this fp8train reads up to version "
                f"{MIRROR_FORMAT}. Upgrade fp8train."
            )
        files = _files(values["files"])
        checkpoints = {
            int(step): MirroredCheckpoint(str(mark), bool(kept), _files(own))
            for step, (mark, kept, own) in values["checkpoints"].items()
        }
        if min(checkpoints, default=0) < 0 or {x.split("/")[0] for x in files} - set(CONTENTS):
            raise ValueError
        rollbacks = list(map(int, values["rollbacks"]))
        return MirrorIndex(str(values["run"]), rollbacks, files, checkpoints, name)
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UsageError(
            f"{url} has an index that fp8train did not write, or that names files which no run "
            "has. Nothing was fetched. Check the URL."
        ) from None


def _files(values: Any) -> Files:
    files = {path: [Blob(name, int(size)) for name, size in own] for path, own in values.items()}
    if not (all(map(is_inner, files)) and all(BLOB.fullmatch(x.name) for x in blobs_of(files))):
        raise ValueError
    return files
