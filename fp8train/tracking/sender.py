"""Sends what waits in an `Outbox`: `python -P -m fp8train.tracking.sender NAME FOLDER`.

Under a run it goes on until its standard input closes, as it does however that run ends.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import filelock

from fp8train.files import read_object, write_atomically
from fp8train.tracking.mailbox import Mailbox
from fp8train.tracking.tracker import TRACKERS

_POLL, _RETRY = 0.5, 30.0  # seconds
_LAST_CHANCE = 600  # seconds for one message, once the run has ended


def send(name: str, folder: Path, ended: threading.Event) -> bool:
    """Send all messages until the run has `ended`. False if some are left."""
    tracker: Any = TRACKERS.find(name, "trackers")
    box, client, mark, status = Mailbox(folder), None, 0, None
    box.gather_loose_messages()
    while True:
        last = ended.is_set()
        try:
            if client is None:
                mark = _replace_any_abandoned_run(tracker, box)
                client = tracker.client(box)
            for message, after in box.read(mark):
                if ended.is_set():
                    signal.alarm(_LAST_CHANCE)
                if "scalars" in message:
                    client.log(message["step"], message["scalars"], message["seconds"])
                elif "key" in message:
                    client.note(message["key"], message["text"])
                mark, status = after, message.get("status")
                if client.immediate and "status" not in message:
                    box.confirm(mark)
            if last:
                summary = read_object(folder.parents[1] / "summary.json")
                client.close(status or summary.get("status"))
                box.confirm(mark)
                return True
            ended.wait(_POLL)
        except Exception as error:  # Clients raise all kinds. Their texts may hold a key.
            write_atomically(box.fault, json.dumps({"kind": type(error).__name__}))
            if ended.is_set():
                return False
            ended.wait(_RETRY)


def _replace_any_abandoned_run(tracker: Any, box: Mailbox) -> int:
    """Retire the tracked run if it is an earlier attempt's. Returns the mark to go on from."""
    attempt, mark = box.delivered()
    if attempt == box.attempt:
        return mark
    if (own := box.folder / "id").exists():
        tracker.client(box).abandon()
        own.unlink()
    box.confirm(0)
    return 0


def main() -> None:
    name, box, ended = sys.argv[1], Path(sys.argv[2]).absolute(), threading.Event()

    def await_the_end() -> None:
        if not sys.stdin.isatty():
            os.read(0, 1)
        signal.alarm(_LAST_CHANCE)
        ended.set()

    os.nice(10)
    threading.Thread(target=await_the_end, daemon=True).start()
    with filelock.FileLock(box / "lock"):  # The sender of a run that was killed may still be at it.
        sys.exit(0 if send(name, box, ended) else 1)


if __name__ == "__main__":
    main()
