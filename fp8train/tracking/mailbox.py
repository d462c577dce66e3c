"""The files through which a run hands its numbers to a service's sender.

The messages are lines of one file, which only grows. The sender keeps a mark in it, up to which
the service has them. A rollback starts a new *attempt*: a new file, and a new tracked run.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fp8train.files import read_object, write_atomically

Message = dict[str, Any]


class Mailbox:
    """A service's folder in a run's `trackers/`, as of the latest attempt."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.start = folder, read_object(folder / "start.json")
        self.attempt: int = self.start.get("attempt", 0)
        self.fault = folder / "fault.json"

    @property
    def _path(self) -> Path:
        return self.folder / f"messages-{self.attempt}.jsonl"

    def open(self, title: str, config: dict[str, Any]) -> None:
        """Record the run's start. What an earlier release left, in a file each, joins the rest."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.start = {"title": title, "config": config, "attempt": self.attempt}
        write_atomically(self.folder / "start.json", json.dumps(self.start))
        for path in sorted(self.folder.glob("*.message")):
            self.post(read_object(path))
            path.unlink()

    def begin_again(self, kept: Iterable[Message]) -> None:
        """Start the next attempt, with these messages."""
        before, self.attempt = self._path, self.attempt + 1
        write_atomically(self._path, "".join(map(_line, kept)))
        self.open(self.start["title"], self.start["config"])
        before.unlink(missing_ok=True)

    def post(self, message: Message) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(message))

    def read(self, mark: int = 0) -> Iterator[tuple[Message, int]]:
        """Yield each whole message past a mark, with the mark after it."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(mark)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                mark += len(line)
                try:
                    message = json.loads(line)
                except ValueError:
                    continue
                yield message, mark

    def delivered(self) -> tuple[int, int]:
        """The attempt that the tracked run belongs to, and the mark up to which it has that."""
        found = read_object(self.folder / "delivered.json")
        return found.get("attempt", 0), found.get("mark", 0)

    def confirm(self, mark: int) -> None:
        record = {"attempt": self.attempt, "mark": mark}
        write_atomically(self.folder / "delivered.json", json.dumps(record))


def _line(message: Message) -> str:
    """It starts with a line break, which closes a line that a kill has cut."""
    return f"\n{json.dumps(message)}\n"
