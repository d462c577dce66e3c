"""`mirror.json`: which run a folder holds, and which mirrored checkpoints are of its own past."""

import json
import secrets
from collections.abc import Iterable
from pathlib import Path

from fp8train.files import read_object, write_atomically
from fp8train.runs.journal import Journal
from fp8train.runs.mirror.index import MirrorIndex
from fp8train.stores.store import md5

LINEAGE = "mirror.json"
RECORDS = ("manifest/data.json", "position/data.json", "_CHECKPOINT_METADATA")
"""The files in which a checkpoint describes itself. Orbax's own has the time of the save."""


class Lineage:
    """Reads and writes a folder's `mirror.json`."""

    def __init__(self, run: Path) -> None:
        self._path = run / LINEAGE
        stored = read_object(self._path)
        self.run: str = stored.get("run") or secrets.token_hex(8)
        self.url: str | None = stored.get("url")  # the mirror that it last reached
        self.marks: list[str] = stored.get("marks", [])
        self.damaged: list[str] = stored.get("damaged", [])  # marks of those that did not restore
        self.restored: str = stored.get("restored", "")  # the index that it last took in whole

    def knows(self, index: MirrorIndex) -> bool:
        """Return whether the mirror has gone no further than this folder took it, or found it."""
        return not index.checkpoints or index.checkpoints[index.newest].mark in self.marks

    def save(self, url: str, marks: Iterable[str] = ()) -> None:
        self.url, self.marks = url, list(dict.fromkeys([*self.marks, *marks]))
        values = {key: x for key, x in vars(self).items() if key != "_path"}
        write_atomically(self._path, json.dumps(values) + "\n")


def mark_of(checkpoint: Path) -> str:
    """Return a digest that differs between any two saves, even of one step."""
    found = (path for name in RECORDS if (path := checkpoint / name).is_file())
    return md5(b"".join(path.read_bytes() for path in found))[:16]


def rollbacks_of(run: Path) -> list[int]:
    """List the steps to which the guard has taken the run back, in order."""
    return [x.checkpoint for x in Journal(run).entries if x.action == "recovered"]
