"""A run's `checkpoints/` folder: saving in the background, pruning, and checked loading."""

import dataclasses
import errno
import logging
import os
import re
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from orbax.checkpoint import v1 as ocp

from fp8train.cluster.group import current_group
from fp8train.config.schema import CheckpointConfig
from fp8train.errors import Diverged, Failure, first_line
from fp8train.files import flush, remove_atomically
from fp8train.training.checkpoint.inventory import find_damage, write_inventory
from fp8train.training.checkpoint.items import Items, Packer, Survey
from fp8train.training.checkpoint.manifest import Damaged, Manifest, Progress, seal
from fp8train.training.state import TrainState


def list_checkpoints(run: Path) -> dict[int, Path]:
    """A run's checkpoints, oldest first. A folder is named by its step only once it is whole."""
    found = (path for path in run.glob("checkpoints/*") if re.fullmatch(r"[0-9]+", path.name))
    return dict(sorted((int(path.name), path) for path in found))


def agreed_checkpoints(run: Path) -> dict[int, Path]:
    """As process 0 lists them: another host's view of the folder may be out of date."""
    found = current_group().decide(lambda: list(map(str, list_checkpoints(run).values())))
    return {int(path.name): path for path in map(Path, found)}


def discard_after(run: Path, step: int) -> None:
    if current_group().leads:
        for later, path in reversed(list_checkpoints(run).items()):
            if later > step:
                remove_atomically(path)


def remove_leftovers(run: Path) -> None:
    """Of a save that failed, or of a kill while saving or pruning."""
    if current_group().leads:
        for path in run.glob("checkpoints/*"):
            if re.fullmatch(r"[0-9]+\.(trash|tmp|(tmp\.)?orbax-checkpoint-tmp.*)", path.name):
                shutil.rmtree(path, ignore_errors=True)


def load_items(checkpoint: Path, manifest: Manifest, shapes: Items, survey: Survey) -> Items:
    """The items of `shapes`, in their shards. Raises `Damaged` unless every bit is as saved.

    Each process reads other files, so they compare what they found before any goes on.
    """
    group, items = current_group(), {}
    if damage := group.decide(lambda: find_damage(checkpoint)):
        raise Damaged(damage)
    try:
        with _by_itself(group.index):
            items = ocp.load_checkpointables(checkpoint, shapes)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # For a cut or missing file, Orbax may raise a bare Exception.
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        damage = f"it is unreadable: {first_line(error)}"
    for found in filter(None, group.gather(damage)):
        raise Damaged(found)
    for item, arrays in survey(items)[0].items():
        for name, record in arrays.items():
            if record != manifest.arrays[item].get(name):
                raise Damaged(f"{item}/{name} does not match its checksum")
    return items


class CheckpointWriter:
    """Saves one checkpoint at a time. Training waits for its checksums and the copy off the device.

    Each process writes its own shards. Process 0 then names the checkpoint, and prunes.
    """

    def __init__(
        self, run: Path, config: CheckpointConfig, packer: Packer, manifest: Manifest
    ) -> None:
        self._run, self._config, self._packer, self._manifest = run, config, packer, manifest
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        logging.getLogger("absl").addFilter(_is_news)
        remove_leftovers(run)

    def save(self, state: TrainState, progress: Progress, spare: int | None = None) -> None:
        """`spare` is a step whose checkpoint stays, however old."""
        self.wait()
        items = self._packer.pack(state)
        arrays, finite = self._packer.survey(items)
        if not finite:
            raise Diverged(f"the weights are not finite after step {progress.step}")
        manifest = dataclasses.replace(self._manifest, arrays=arrays)
        path = self._run / "checkpoints" / str(progress.step)
        path.parent.mkdir(exist_ok=True)
        records = {"manifest": seal(manifest), "position": seal(progress)}
        with _json_items():
            response = ocp.save_checkpointables_async(path.with_suffix(".tmp"), items | records)
        self._pending = self._thread.submit(self._finish, response, path, spare)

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

    def _finish(self, response: Any, path: Path, spare: int | None) -> None:
        try:
            response.result()
            if not current_group().leads:
                return
            write_inventory(path.with_suffix(".tmp"))
            path.with_suffix(".tmp").rename(path)
            flush(path.parent)  # The new name is safe before an old one goes.
        except Exception as error:
            remove_leftovers(self._run)
            raise Failure(
                f"could not write {path}: {_cause(error)}. Earlier checkpoints are whole."
            ) from error
        every = self._config.keep_every
        for step, old in list(list_checkpoints(self._run).items())[: -self._config.keep]:
            if step != spare and not (every and step % every == 0):
                remove_atomically(old)


def _is_news(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a traceback for the one failure that `_finish` reports."""
    return "_SignalingThread.run() raised" not in str(record.msg)


def _cause(error: Exception) -> str:
    """TensorStore puts the system's own words at the end of a long message."""
    causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO))
    return next((cause for cause in causes if cause in str(error)), first_line(error))


def _by_itself(process: int) -> Any:
    """Without Orbax's barriers, at which the others would wait for one that has met damage."""
    context = ocp.Context()
    context.multiprocessing.primary_host = process
    context.multiprocessing.active_processes = {process}
    return context


def _json_items() -> Any:
    registry = ocp.handlers.local_registry()
    for name in ("manifest", "position"):
        registry.add(ocp.handlers.JsonHandler, checkpointable_name=name)
    context = ocp.Context()
    context.checkpointables.registry = registry
    return context
