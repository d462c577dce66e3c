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


class Mailbox:
    """Reads and writes a service's folder in a run's `trackers/`, at the latest attempt."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.start = folder, read_object(folder / "start.json")
        self.attempt: int = self.start.get("attempt", 0)
        self.fault = folder / "fault.json"

    @property
    def _path(self) -> Path:
        return self.folder / f"messages-{self.attempt}.jsonl"

    def open(self, title: str, config: dict[str, Any]) -> None:
        """Record the run's title and config."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.start = {"title": title, "config": config, "attempt": self.attempt}
        write_atomically(self.folder / "start.json", json.dumps(self.start))
        self.gather_loose_messages()

    def gather_loose_messages(self) -> None:
        """Append the messages that an earlier release left, in a file each."""
        for path in sorted(self.folder.glob("*.message")):
            self.post(read_object(path))
            path.unlink()

    def begin_again(self, kept: Iterable[dict[str, Any]]) -> None:
        """Start the next attempt, with these messages."""
        before, self.attempt = self._path, self.attempt + 1
        write_atomically(self._path, "".join(map(_line, kept)))
        self.open(self.start["title"], self.start["config"])
        before.unlink(missing_ok=True)

    def post(self, message: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(message))

    def read(self, mark: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        """Yield each whole message past a mark, with the mark after it."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(mark)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                mark += len(line)
                with contextlib.suppress(ValueError):  # It is blank, or a kill has cut it.
                    yield json.loads(line), mark

    def delivered(self) -> tuple[int, int]:
        """Return the tracked run's attempt, and the mark up to which it has the messages."""
        found = read_object(self.folder / "delivered.json")
        return found.get("attempt", 0), found.get("mark", 0)

    def confirm(self, mark: int) -> None:
        record = {"attempt": self.attempt, "mark": mark}
        write_atomically(self.folder / "delivered.json", json.dumps(record))


def _line(message: dict[str, Any]) -> str:
    """Encode a message. The line break before it closes a line that a kill has cut."""
    return f"\n{json.dumps(message)}\n"
