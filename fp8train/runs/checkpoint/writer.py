"""Saves checkpoints in the background, reads each one back, and only then prunes."""

import dataclasses
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fp8train.config.schema import CheckpointConfig
from fp8train.errors import Diverged, Failure
from fp8train.files import flush
from fp8train.parallel.cluster.group import current_group
from fp8train.runs.checkpoint import files, store
from fp8train.runs.checkpoint.inventory import write_inventory
from fp8train.runs.checkpoint.items import ArrayRecords, Items, Survey, on_the_devices, stored_slots
from fp8train.runs.checkpoint.manifest import (
    Damaged,
    Manifest,
    Progress,
    read_manifest,
    read_progress,
    seal,
)
from fp8train.runs.checkpoint.staging import Staging
from fp8train.runs.mirror.background import Mirror
from fp8train.runs.state import StateSpec, TrainState

_CHANNEL = "checkpoint"


class CheckpointWriter:
    """Saves one checkpoint at a time. Training waits for its checksums and the copy off the device.

    Each process writes its own shards, and reads them back. Process 0 names the checkpoint.
    """

    def __init__(
        self,
        run: Path,
        spec: StateSpec,
        manifest: Manifest,
        config: CheckpointConfig,
        mirror: Mirror | None = None,
    ) -> None:
        self.mirror = mirror or Mirror()
        self._run, self._spec, self._manifest, self._config = run, spec, manifest, config
        self._staging, self._survey = Staging(spec), Survey(spec.layout)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._passing: set[int] = set()
        store.remove_leftovers(run)

    def save(
        self, state: TrainState, progress: Progress, spare: int | None = None, *, due: bool = True
    ) -> None:
        """Start saving `state`. `spare` is a step whose checkpoint stays, however old.

        One that is not `due` stays only while it is the newest, the best or spared.
        """
        self.wait()
        self._passing |= set() if due else {progress.step}
        arrays: ArrayRecords = {item: {} for item in self._staging.shapes}
        items: Items = {item: {} for item in arrays}
        for held in on_the_devices(stored_slots(self._spec, state)):
            found, finite = self._survey(held, self._staging.shapes)
            if not finite:
                raise Diverged(f"the weights are not finite after step {progress.step}")
            for item, copies in self._staging(held).items():
                items[item] |= copies
                arrays[item] |= found.get(item, {})
            del held  # before the next is fetched
        manifest = dataclasses.replace(self._manifest, arrays=arrays)
        path = self._run / "checkpoints" / str(progress.step)
        path.parent.mkdir(exist_ok=True)
        records = {"manifest": seal(manifest), "position": seal(progress)}
        response = files.start_writing(path.with_suffix(".tmp"), items, records)
        self._pending = self._thread.submit(self._finish, response, path, items, spare)

    def check(self) -> None:
        """Raise if a save has failed. Does not wait."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _finish(self, response: Any, path: Path, items: Items, spare: int | None) -> None:
        group = current_group()
        try:
            response.result()
            if group.leads:
                write_inventory(path.with_suffix(".tmp"))
                path.with_suffix(".tmp").rename(path)
                flush(path.parent)  # The new name is safe before an old one goes.
        except Exception as error:
            store.remove_leftovers(self._run)
            raise _failure(path, files.cause(error)) from error
        # Only under its last name: a network file system may remember that the others were absent.
        group.gather(None, _CHANNEL)
        for damage in filter(None, group.gather(_damage(path, items), _CHANNEL)):
            if group.leads:
                store.set_aside(path)
            group.gather(None, _CHANNEL)
            raise _failure(path, damage)
        if group.leads:
            store.prune(self._run, self._config, spare, self._passing, self.mirror.prune)
            self.mirror.follow()


def _damage(checkpoint: Path, written: Items) -> str | None:
    try:
        read_manifest(checkpoint)
        read_progress(checkpoint)
        files.read_back(checkpoint, written)
    except Damaged as error:
        return str(error)
    return None


def _failure(path: Path, cause: str) -> Failure:
    return Failure(f"could not write {path}: {cause}. Earlier checkpoints are whole.")
