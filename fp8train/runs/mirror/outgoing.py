"""Keeps the checkpoint that is being uploaded readable, even once the run has pruned it.

A store that takes longer over a checkpoint than the run keeps it would otherwise never get one.
"""

import shutil
import threading
from pathlib import Path

from fp8train.files import remove_atomically
from fp8train.runs.mirror.lineage import mark_of


class Outgoing:
    """Holds at most one checkpoint. Reading one that has gone raises `FileNotFoundError`."""

    def __init__(self, run: Path) -> None:
        self._run, self._lock = run, threading.RLock()
        self._held: tuple[int, str] | None = None
        self._path = run
        self.pruned: set[int] = set()

    def hold(self, step: int, mark: str) -> dict[str, int]:
        """Hold this checkpoint in place of any other, and return the size of each of its files."""
        with self._lock:
            if self._held != (step, mark):
                self.release()
                self._held, self._path = (step, mark), self._run / "checkpoints" / str(step)
            found = (path for path in sorted(self._path.rglob("*")) if path.is_file())
            sizes = {path.relative_to(self._path).as_posix(): path.stat().st_size for path in found}
            self.check()
            return sizes

    def read(self, name: str, start: int, size: int) -> bytes:
        with self._lock:
            file = (self._path / name).open("rb")
        with file:
            file.seek(start)
            return file.read(size)

    def check(self) -> None:
        """Raise unless it is still the same save. After a rollback, the step is saved again."""
        with self._lock:
            if not self._held or mark_of(self._path) != self._held[1]:
                raise FileNotFoundError(self._path)

    def release(self) -> None:
        with self._lock:
            if self._path.suffix == ".trash" and self._held:
                shutil.rmtree(self._path, ignore_errors=True)
            self._held = None

    def prune(self, checkpoint: Path) -> None:
        """Delete a checkpoint. One that is held loses its name now, and its files when released."""
        with self._lock:
            self.pruned.add(int(checkpoint.name))
            if self._held and checkpoint == self._path:
                self._path = checkpoint.rename(checkpoint.with_suffix(".trash"))
                return
        remove_atomically(checkpoint)
