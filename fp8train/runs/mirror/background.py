"""Keeps a run's mirror up to date from a thread of process 0, which training never waits for."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from fp8train.config.schema import Config
from fp8train.errors import Failure, UsageError, first_line, warn
from fp8train.files import remove_atomically
from fp8train.parallel.cluster.group import current_group
from fp8train.parallel.signals import stop_when_safe
from fp8train.runs.folder import RunFolder
from fp8train.runs.mirror import lease
from fp8train.runs.mirror.outgoing import Outgoing
from fp8train.runs.mirror.snapshot import FolderSnapshot
from fp8train.runs.mirror.uploader import Uploader
from fp8train.stores.faults import StoreDown, StoreFault
from fp8train.stores.store import Store
from fp8train.tracking.console import say

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0  # seconds between tries. They double.
_LAST_TRIES = 3  # that may fail in a row, with nothing sent, once the run has ended
_PARTING_SECONDS = 2.0
_TAKEN = "another job has taken it over"


class Mirror:
    """A run's mirror, as training sees it. This base class is for a process that writes to none."""

    def __init__(self, url: str | None = None) -> None:
        self.url = url
        self.lag: str | None = None  # how it was behind, when it was last waited for

    def prune(self, checkpoint: Path) -> None:
        """Delete one of the folder's checkpoints."""
        remove_atomically(checkpoint)

    def follow(self) -> None:
        """Start to copy the folder as it is now. Call it where nothing else is changing that."""

    def settle(self) -> None:
        """Wait for the mirror at the run's end. All processes call it, and all learn its `lag`."""
        if self.url:
            self.follow()
            self.lag = current_group().decide(self.wait)
            if not self.lag:
                say(f"the mirror {self.url} is up to date.")

    def wait(self) -> str | None:
        """Wait for as long as the copy makes progress. If it is left behind, say how."""
        return None


class LiveMirror(Mirror):
    """Uploads the latest snapshot, and tries again for as long as that fails."""

    def __init__(self, run: Path, config: Config) -> None:
        self._store = Store(str(config.checkpoint.mirror))
        super().__init__(self._store.url)
        self._run, self._config, self._outgoing = run, config, Outgoing(run)
        self.uploader = Uploader(self._store, run, self._outgoing)
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._pending: FolderSnapshot | None = None  # None once the mirror has caught up
        self._fault: str | None = None  # of which the user has been told
        self._failures, self._ending = 0, False
        self._saved = -1  # the step of the folder's newest checkpoint
        with contextlib.suppress(StoreDown):  # The thread tries again.
            self.uploader.claim(starting=True)
        self._threads = [
            threading.Thread(target=work, name="mirror", daemon=True)
            for work in (self._upload, self._beat)
        ]
        for thread in self._threads:
            thread.start()

    def prune(self, checkpoint: Path) -> None:
        self._outgoing.prune(checkpoint)

    def follow(self) -> None:
        snapshot = FolderSnapshot.take(self._run, self._config.checkpoint, self._outgoing.pruned)
        with self._changed:
            self._pending, self._saved = snapshot, snapshot.newest
            self._changed.notify_all()

    def wait(self) -> str | None:
        """Only SIGINT cuts it short: after SIGTERM, the machine may be about to go."""
        limit = self._config.timeout.mirror
        uploads, since, told = self.uploader.uploads, time.monotonic(), False
        began = since
        with stop_when_safe() as requests, self._changed:
            self._failures, self._ending = 0, True
            self._changed.notify_all()
            while self._pending and self._failures < _LAST_TRIES:
                if any(request.number == signal.SIGINT for request in requests):
                    return self.behind("the wait was interrupted")
                if uploads != self.uploader.uploads:
                    uploads, since = self.uploader.uploads, time.monotonic()
                if time.monotonic() - since > limit:
                    return self.behind(f"nothing arrived for timeout.mirror={limit:g} seconds")
                if not told and (told := time.monotonic() - began > _PARTING_SECONDS):
                    say(f"waiting for the mirror, {self.url}...")
                self._changed.wait(0.1)
            return self.behind()

    def behind(self, why: str | None = None) -> str | None:
        """Describe what the mirror lacks, or return None if it has caught up."""
        if not self._pending:
            return None
        if self._fault == _TAKEN:
            return (
                f"the mirror {self.url} lacks this job's work: {_TAKEN}. To mirror {self._run}, "
                "run the same command again with another checkpoint.mirror."
            )
        step = self.uploader.index.newest
        has = f"its newest checkpoint is of step {step}" if step >= 0 else "it has no checkpoint"
        if step == self._saved:
            has = "it lacks the last logs, or an earlier checkpoint"
        elif not self.uploader.index.name:
            has = "this job has written nothing to it"
        cause = f" ({why or self._fault})" if why or self._fault else ""
        return (
            f"the mirror {self.url} is behind{cause}: {has}. {self._run} has it all, so keep that "
            "folder, and run the same command again to catch up."
        )

    def close(self) -> None:
        """End the threads, without waiting long for a request that hangs."""
        with self._changed:
            self.uploader.stopped = True
            self._closed.set()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(_PARTING_SECONDS)
        self._outgoing.release()

    def _upload(self) -> None:
        pause = FIRST_PAUSE
        while snapshot := self._next():
            if error := self._send(snapshot):
                self._outgoing.release()
            with self._changed:
                if not error:
                    self._caught_up(snapshot)
                    pause = FIRST_PAUSE
                elif not self._closed.is_set():
                    self._failed(error, snapshot, pause)
                    pause = min(2 * pause, LONGEST_PAUSE)

    def _next(self) -> FolderSnapshot | None:
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._closed.is_set())
            return None if self._closed.is_set() else self._pending

    def _send(self, snapshot: FolderSnapshot) -> Exception | None:
        """Stay with one snapshot for as long as each try gets further, and return any error."""
        while True:
            uploads = self.uploader.uploads
            try:
                self.uploader.send(snapshot, lambda: self._pending is not snapshot)
                return None
            except Exception as error:  # No fault of the mirror's may stop training.
                if uploads == self.uploader.uploads or not isinstance(error, StoreFault):
                    return error

    def _caught_up(self, snapshot: FolderSnapshot) -> None:
        self._failures = 0
        if self._pending is snapshot:
            self._pending = None
        if self._fault and not self._ending:
            say(f"the mirror {self.url} works again.")
        self._fault = None
        self._changed.notify_all()

    def _failed(self, error: Exception, snapshot: FolderSnapshot, pause: float) -> None:
        """Give one notice for an outage, however long it lasts, and pause."""
        if isinstance(error, FileNotFoundError):  # The run has moved on, and will say where to.
            if self._pending is not snapshot:
                return
        else:
            told, self._fault = self._fault, getattr(error, "kind", "") or first_line(error)
            notice = (
                f"the mirror {self.url} is falling behind ({self._fault}). Training goes on, and "
                "the mirror will catch up when it can."
            )
            if isinstance(error, lease.MirrorTaken):
                self._fault, notice = _TAKEN, f"{error} This one trains on, and is not mirrored."
            if not self._ending and (not told or told != self._fault == _TAKEN):
                warn(notice)
        self._failures += 1
        ending = self._ending
        self._changed.wait_for(
            lambda: self._closed.is_set() or self._ending != ending,
            FIRST_PAUSE if ending else pause,
        )

    def _beat(self) -> None:
        while not self._closed.wait(lease.BEAT_SECONDS):
            if job := self.uploader.job:
                with contextlib.suppress(Failure):  # The next upload tells the user.
                    lease.renew(self._store, job, self._run)
        if job := self.uploader.job:
            with contextlib.suppress(Failure):
                lease.release(self._store, job)


@contextlib.contextmanager
def mirrored(folder: RunFolder, config: Config) -> Iterator[Mirror]:
    """Claim the run's mirror, if it has one. A run that ends or stops with it behind fails."""
    group, url = current_group(), config.checkpoint.mirror
    live = LiveMirror(folder.path, config) if url and group.leads else None
    mirror = live or Mirror(url and url.rstrip("/"))
    try:
        yield mirror
    except KeyboardInterrupt:
        if not mirror.lag:
            raise
    except Exception as error:
        if live and not mirror.lag:  # Other processes would wait for this one, in a collective.
            mirror.lag = live.wait() if group.count == 1 else live.behind()
        if mirror.lag:
            warn(mirror.lag)
        holds_a_run = live and live.uploader.index.checkpoints and not folder.written
        if holds_a_run and isinstance(error, UsageError) and "new run_dir" in str(error):
            advice = f"A new run also needs a new checkpoint.mirror, since {url} holds this one."
            raise type(error)(f"{error}\n{advice}") from error
        raise
    finally:
        if live:
            live.close()
    if mirror.lag:
        raise Failure(mirror.lag)
