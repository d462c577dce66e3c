"""`Outbox`: a tracker for a service, which training never waits for.

The run leaves each message in its own folder. A process of its own, `fp8train.tracking.sender`,
hands them to the service's client, and deletes them. What cannot be sent stays for the next start.
"""

import importlib.util
import json
import logging
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, ClassVar, Protocol

from fp8train.config.changes import flatten
from fp8train.errors import UsageError
from fp8train.files import read_object, write_atomically
from fp8train.tracking.tracker import Record, RunInfo, Tracker

log = logging.getLogger(__name__)

START, FAULT, MESSAGES = "start.json", "fault.json", "*.message"
PATIENCE = 30  # seconds that a run's end waits for the last messages


class Client(Protocol):
    """The tracked run, in the service's own client."""

    def log(self, step: int, scalars: dict[str, float], seconds: float) -> None:
        """Record a step, which was logged at that time since 1970."""

    def note(self, key: str, text: str) -> None: ...

    def close(self, *, finished: bool) -> None: ...


class Outbox(Tracker):
    """Sends each step once: one that the run logs again, after a resume, keeps its first values."""

    name: ClassVar[str]  # of the tracker, of its client's package and of its extra
    advice: ClassVar[str]  # for when it cannot send

    @classmethod
    def connect(cls, box: Path, title: str, config: dict[str, Any]) -> Client:
        """In the sender: open the tracked run, or make it. Its id is kept in the folder `box`."""
        raise NotImplementedError

    @classmethod
    def check(cls) -> None:
        if not importlib.util.find_spec(cls.name):
            raise UsageError(
                f"the tracker {cls.name} needs the extra of its name. In fp8train's checkout, run: "
                f"pip install -e '.[{cls.name}]'. From a wheel: pip install 'fp8train[{cls.name}]'"
            )

    def __init__(self, run: RunInfo) -> None:
        super().__init__(run)
        self._box, self._warned = run.folder / "trackers" / self.name, False
        self._box.mkdir(parents=True, exist_ok=True)
        (self._box / FAULT).unlink(missing_ok=True)
        self._newest = read_object(self._box / "newest.json").get("step", 0)
        start = {"title": run.folder.name, "config": flatten(run.config)}
        write_atomically(self._box / START, json.dumps(start))
        # A client's output may hold a key, so none of it is kept. Ctrl-C must not reach it either.
        self._sender = subprocess.Popen(
            [sys.executable, "-m", "fp8train.tracking.sender", self.name, self._box],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def log(self, record: Record) -> None:
        if record.step > self._newest:
            self._newest, scalars = record.step, record.scalars()
            self._post(record.step, "step", scalars=scalars, seconds=time.time())
            write_atomically(self._box / "newest.json", json.dumps({"step": record.step}))
        self._warn_of_a_fault()

    def log_guard(self, entry: dict[str, Any]) -> None:
        key = f"guard/step_{entry['step']}/{entry['action']}"
        self._post(entry["step"], entry["action"], key=key, text=entry["message"])

    def close(self) -> None:
        assert self._sender.stdin
        self._sender.stdin.close()
        try:
            self._sender.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            log.warning(f"{self.name} is slow. The last numbers are being sent in the background.")
        self._warn_of_a_fault()

    def _post(self, step: int, kind: str, **content: Any) -> None:
        path = self._box / MESSAGES.replace("*", f"{step:010d}.{kind}")
        write_atomically(path, json.dumps({"step": step, **content}))

    def _warn_of_a_fault(self) -> None:
        if not self._warned and (kind := read_object(self._box / FAULT).get("kind")):
            self._warned = True
            log.warning(
                f"{self.name} cannot send ({kind}). {self.advice} Its numbers wait in {self._box}, "
                f"and go when it can, or by python -m fp8train.tracking.sender {self.name} FOLDER"
            )
