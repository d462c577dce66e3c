"""Brings a run's folder up to its mirror, before the run's settings are read from that folder."""

import contextlib
import hashlib
import itertools
import shutil
from pathlib import Path

import filelock

from fp8train.errors import Failure, UsageError, warn
from fp8train.files import flush, make_folder, refuse_url
from fp8train.runs.checkpoint.store import list_checkpoints
from fp8train.runs.folder import CONTENTS, LOGS, RunFolder, check_run_dir, refuse_if_claimed
from fp8train.runs.mirror import lease
from fp8train.runs.mirror.download import BadFile, download, remove, size_of
from fp8train.runs.mirror.index import MirrorIndex, read_index
from fp8train.runs.mirror.lineage import Lineage, mark_of, rollbacks_of
from fp8train.runs.scores import Scores
from fp8train.stores.faults import StoreDown
from fp8train.stores.store import Store
from fp8train.stores.urls import check_url
from fp8train.tracking.console import say

_STAGING = ".restoring"


def restore(url: str, run_dir: str | None, patience: float = 1) -> str:
    """Check the mirror, fetch what the folder lacks to go on, and return the folder's name.

    With no `run_dir`, the folder is named after the URL. Every process of a run calls this, before
    they meet, and whichever comes first fetches. `patience` is as for `refuse_if_claimed`.
    """
    check_url("checkpoint.mirror", url)
    refuse_url("run_dir", run_dir)
    check_run_dir(run_dir := run_dir or _folder_for(url.rstrip("/")))
    refuse_if_claimed(run_dir, patience)
    store, run = Store(url), Path(run_dir).expanduser().absolute()
    try:
        lease.refuse_if_alive(store, read_index(store).job, run)
        lease.check_writable(store)
        index = read_index(store)  # A job that was ending may have written once more.
    except StoreDown:
        is_whole = list_checkpoints(run) and not (run / _STAGING).exists()
        if is_whole and Lineage(run).url == store.url:
            return run_dir  # The run goes on, and says that its mirror is behind.
        raise
    if index.checkpoints:
        make_folder(run, "run_dir")
        with filelock.FileLock(run / f"{_STAGING}.lock"):
            if _is_behind(run, index, store.url):
                _restore(store, index, run)
    return run_dir


def _folder_for(url: str) -> str:
    name = "".join(x if x.isalnum() or x in "._-" else "-" for x in url.rpartition("/")[2])
    return f"runs/{name[:64]}-{hashlib.sha256(url.encode()).hexdigest()[:8]}"


def _is_behind(run: Path, index: MirrorIndex, url: str) -> bool:
    """Return whether the run should go on from the mirror, and not from its folder."""
    RunFolder(run)  # It refuses a folder that holds the user's own files.
    lineage, own = Lineage(run), max(list_checkpoints(run), default=-1)
    if own < 0:
        return True
    if lineage.run != index.run:
        raise UsageError(
            f"{url} holds another run than {run} does, and two runs cannot share a mirror. Choose "
            "another checkpoint.mirror; or a new run_dir, to go on with the mirror's run."
        )
    if lineage.restored == index.name:
        return False
    if lineage.knows(index):
        return own < index.newest and len(rollbacks_of(run)) <= len(index.rollbacks)
    if own > index.newest:
        raise _forked(run, url, own, index.newest)
    return True


def _forked(run: Path, url: str, own: int, theirs: int) -> UsageError:
    return UsageError(
        f"this run has gone on in two places: to step {own} in {run}, and by another job to step "
        f"{theirs} in {url}. Choose another checkpoint.mirror to go on from the folder, or a new "
        "run_dir to go on from the mirror."
    )


def _restore(store: Store, index: MirrorIndex, run: Path) -> None:
    """Fetch the logs and settings, the newest whole checkpoint and the best, and move them in.

    The other checkpoints stay in the mirror alone.
    """
    staging, held, lineage = run / _STAGING, list_checkpoints(run), Lineage(run)
    same = {n for n, x in index.checkpoints.items() if n in held and mark_of(held[n]) == x.mark}

    def fetch(step: int) -> bool:
        if step not in same:
            files = index.checkpoints[step].files
            say(f"fetching step {step} from {store.url} ({size_of(files) / 2**20:,.1f} MiB)...")
            try:
                download(store, files, staging / str(step))
            except BadFile as error:
                warn(f"checkpoint {step} in {store.url} is damaged: {error}.")
                remove(staging / str(step))
                lineage.damaged.append(index.checkpoints[step].mark)
                return False
        return True

    newest = next(filter(fetch, sorted(index.checkpoints, reverse=True)), None)
    own, marks = max(held, default=-1), [x.mark for x in index.checkpoints.values()]
    if newest is None and not held:
        raise Failure(
            f"no checkpoint in {store.url} is whole. Restore one from a copy, or choose another "
            "checkpoint.mirror."
        )
    if newest is not None and newest >= own:
        _fetch_contents(store, index, staging / "run")
        best = Scores.read(staging / "run", newest).best(index.checkpoints)
        steps = [best, newest] if best and best != newest and fetch(best) else [newest]
        _set_aside(run, [held[step] for step in held.keys() - same], store.url)
        lineage.run = index.run
        lineage.save(store.url)
        _move_in(run, [step for step in steps if step not in same])
    elif not lineage.knows(index):
        raise _forked(run, store.url, own, index.newest)
    lineage.restored = index.name
    lineage.save(store.url, marks)
    shutil.rmtree(staging, ignore_errors=True)


def _fetch_contents(store: Store, index: MirrorIndex, folder: Path) -> None:
    """Fetch all but the checkpoints. The run can go on without a log that is damaged."""
    files = dict(index.files)
    while True:
        try:
            return download(store, files, folder)
        except BadFile as error:
            if error.name.split("/")[0] not in LOGS:
                raise Failure(
                    f"the run in {store.url} is damaged: {error}. Restore it from a copy, or "
                    "choose another checkpoint.mirror."
                ) from None
            warn(f"in {store.url}, {error}. The run goes on without it.")
            del files[error.name]


def _set_aside(run: Path, checkpoints: list[Path], url: str) -> None:
    """Move away what the mirror's files will replace. The config marks a run, so it is copied."""
    if paths := [*checkpoints, *(run / x for x in CONTENTS if (run / x).exists())]:
        names = (run / f"superseded-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        for path in paths:
            (target := aside / path.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target) if path.name == "config.yaml" else path.rename(target)
        warn(f"the run goes on from {url}, which is ahead. What that replaces is in {aside}.")


def _move_in(run: Path, steps: list[int]) -> None:
    """The newest checkpoint comes last, so that after a kill the folder is still behind."""
    staging = run / _STAGING
    for name in CONTENTS:
        with contextlib.suppress(FileNotFoundError):
            (staging / "run" / name).replace(run / name)
    (run / "checkpoints").mkdir(exist_ok=True)
    flush(run)
    for step in steps:
        (staging / str(step)).rename(run / "checkpoints" / str(step))
    flush(run / "checkpoints")
