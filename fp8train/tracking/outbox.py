"""`Outbox`: a tracker for a service, which training never waits for.

The run leaves each message in its own folder. A process of its own, `fp8train.tracking.sender`,
hands them to the service's client. What has not been delivered is sent at the next start.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol

from fp8train.config.changes import changes, flatten
from fp8train.config.stored import deciding
from fp8train.errors import require_extra, warn
from fp8train.files import read_object, read_steps, write_atomically
from fp8train.tracking.mailbox import Mailbox
from fp8train.tracking.tracker import Record, RunInfo, Tracker
from fp8train.tracking.trackers.jsonl import METRICS

PATIENCE = 30  # seconds that a run's end waits for the last messages
_RESTARTS = 3  # of a sender that has died


class Client(Protocol):
    """A run at the service, as the sender sees it. The mailbox's file `id` names it."""

    immediate: bool  # whether a call that has returned is delivered, and not only one to `close`

    def log(self, step: int, scalars: dict[str, float], seconds: float) -> None:
        """Record a step, which was logged at the Unix time `seconds`."""

    def note(self, key: str, text: str) -> None: ...

    def close(self, status: str | None) -> None:
        """Deliver all, and mark how the run ended: as its summary says, or None for a crash."""

    def abandon(self) -> None:
        """Close the run, and mark it as replaced by another."""


def _step_message(record: Record) -> dict[str, Any]:
    return {"step": record.step, "scalars": record.scalars(), "seconds": time.time()}


class Outbox(Tracker):
    """Sends each step once. Neither service can forget one, so a rollback gets a new tracked run.

    Steps that a resume only repeats, under the same settings, are no rollback.
    """

    name: ClassVar[str]  # of the tracker, of its client's package and of its extra
    advice: ClassVar[str]  # for when it cannot send
    client: ClassVar[Callable[..., Client]]  # Given the mailbox, it opens or makes the tracked run.

    @classmethod
    def check(cls) -> None:
        require_extra(f"the tracker {cls.name}", cls.name, cls.name)

    def __init__(self, run: RunInfo) -> None:
        super().__init__(run)
        self._box = box = Mailbox(run.folder / "trackers" / self.name)
        self._warned, self._restarts = False, 0
        before, now = box.start.get("config"), flatten(run.config)
        self._newest = read_object(box.folder / "newest.json").get("step", 0)
        if before and self._newest > run.resume_after and changes(deciding(before), deciding(now)):
            box.gather_loose_messages()
            box.begin_again(self._history())
            self._note_newest(run.resume_after)
        box.open(run.folder.name, now)
        box.fault.unlink(missing_ok=True)
        self._sender = self._start_sender()

    def log(self, record: Record) -> None:
        if record.step > self._newest:
            self._box.post(_step_message(record))
            self._note_newest(record.step)
        self._revive()
        self._warn_of_a_fault()

    def log_guard(self, entry: dict[str, Any]) -> None:
        key = f"guard/step_{entry['step']}/{entry['action']}"
        self._box.post({"key": key, "text": entry["message"]})

    def close(self) -> None:
        self._box.post({"status": read_object(self.run.folder / "summary.json").get("status")})
        self._revive()
        try:
            self._sender.communicate(timeout=PATIENCE)  # It ends once its input is closed.
            if code := self._sender.returncode:
                self._warn_of_a_fault(f"its sender ended with code {code}")
        except subprocess.TimeoutExpired:
            warn(f"{self.name} is slow. The last numbers are being sent in the background.")
        self._warn_of_a_fault()

    def _history(self) -> list[dict[str, Any]]:
        """Return the messages that a rollback keeps. metrics.jsonl fills in for missing ones."""
        last = self.run.resume_after
        messages = [x for x, _ in self._box.read() if x.get("step", 0) <= last]
        first = min((x["step"] for x in messages if "scalars" in x), default=last + 1)
        rows = (row for row in read_steps(self.run.folder / METRICS) if row["step"] < first)
        known = ({key: x for key, x in row.items() if x is not None} for row in rows)
        return [_step_message(Record(row["step"], row)) for row in known] + messages

    def _note_newest(self, step: int) -> None:
        self._newest = step
        write_atomically(self._box.folder / "newest.json", json.dumps({"step": step}))

    def _start_sender(self) -> subprocess.Popen[bytes]:
        """Start the sender where Ctrl-C does not reach it. Its output may hold a key: drop it."""
        ours = Path(__file__).resolve().parents[2]
        path = [x for x in sys.path if Path(x).resolve() != Path.cwd()]  # none of the user's files
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "fp8train.tracking.sender", self.name, self._box.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([*path, str(ours)])},
            start_new_session=True,
        )

    def _revive(self) -> None:
        if (code := self._sender.poll()) is None:
            return
        if self._restarts == _RESTARTS:
            self._warn_of_a_fault(f"its sender ended with code {code}")
            return
        warn(f"the sender for {self.name} ended with code {code}. Starting it again.")
        self._sender.communicate()  # It closes the pipe.
        self._restarts, self._sender = self._restarts + 1, self._start_sender()

    def _warn_of_a_fault(self, otherwise: str | None = None) -> None:
        if not self._warned and (kind := read_object(self._box.fault).get("kind", otherwise)):
            self._warned = True
            warn(
                f"{self.name} cannot send ({kind}). {self.advice} Its numbers wait in "
                f"{self._box.folder}, and go when it can, or by python -P -m "
                f"fp8train.tracking.sender {self.name} FOLDER"
            )
