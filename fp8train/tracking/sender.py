"""Sends what waits in an `Outbox`: `python -m fp8train.tracking.sender NAME FOLDER`.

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
from fp8train.tracking.outbox import FAULT, MESSAGES, START, Client
from fp8train.tracking.tracker import TRACKERS

_POLL, _RETRY = 0.5, 30.0  # seconds
_LAST_CHANCE = 600  # seconds for one message, once the run has ended


def send(name: str, box: Path, ended: threading.Event) -> bool:
    """Send all messages until the run has `ended`. False if some are left."""
    tracker: Any = TRACKERS.find(name, "trackers")
    start, client = read_object(box / START), None
    while True:
        last = ended.is_set()
        try:
            client = client or tracker.connect(box, start["title"], start["config"])
            _empty(box, client, ended)
            if last:
                newest = read_object(box / "newest.json").get("step")
                client.close(finished=newest == start["config"].get("steps"))
                return True
            ended.wait(_POLL)
        except Exception as error:  # Clients raise all kinds. Their texts may hold a key.
            write_atomically(box / FAULT, json.dumps({"kind": type(error).__name__}))
            if ended.is_set():
                return False
            ended.wait(_RETRY)


def _empty(box: Path, client: Client, ended: threading.Event) -> None:
    for path in sorted(box.glob(MESSAGES)):
        if ended.is_set():
            signal.alarm(_LAST_CHANCE)
        message = read_object(path)
        if "scalars" in message:
            client.log(message["step"], message["scalars"], message["seconds"])
        elif "key" in message:
            client.note(message["key"], message["text"])
        path.unlink()


def main() -> None:
    name, box, ended = sys.argv[1], Path(sys.argv[2]), threading.Event()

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
