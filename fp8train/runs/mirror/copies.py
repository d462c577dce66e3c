"""Reads a mirror by its URL, through a copy in the cache that is laid out as a run's folder.

The copy has the run's settings and each checkpoint's records. Arrays come when they are read, so
generating fetches no optimizer state.
"""

import contextlib
import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from fp8train.errors import Failure, UsageError, warn
from fp8train.files import make_folder, read_object, write_atomically
from fp8train.runs.checkpoint.inventory import NAME as INVENTORY
from fp8train.runs.folder import CARRIED, CONTENTS
from fp8train.runs.mirror.download import BadFile, download, inside, remove, size_of
from fp8train.runs.mirror.index import Blob, Files, MirrorIndex, read_index
from fp8train.stores.store import Store, in_parallel, md5
from fp8train.stores.urls import cached_at, url_of

_ARRAYS = ("weights", "optimizer", "scales")
_SOURCE = ".source.json"  # in a copy's folder: which objects its files came from
_NOTABLE_BYTES = 2**28


def fetch_run(run: Path) -> None:
    """Bring a copy up to date, but for TensorBoard's files. Any other folder is left alone."""
    if url := url_of(run):
        store, index = _open(url)
        with _locked(run):
            _fetch_contents(store, index, run, without="tensorboard")
            _fetch_records(store, index, run / "checkpoints")


def fetch_logs(url: str) -> list[Path]:
    """Fetch what a report reads of the run at `url`, or of each run of the sweep there."""
    store, urls = Store(url), [url]
    if not read_index(store).name:
        inner = {x[0] for name in store.list() if (x := name.split("/"))[1:2] == ["index"]}
        urls = [f"{store.url}/{n}" for n in sorted(filter(str.isdecimal, inner), key=int)] or urls
    for own in urls:
        store, index = _open(own)
        with _locked(cached_at(own)):
            _fetch_contents(store, index, cached_at(own), without=CARRIED)
    return list(map(cached_at, urls))


def fetch_items(checkpoint: Path, items: Collection[str]) -> None:
    """Fetch some items of a copy's checkpoint, if it lacks them. Raises `Damaged`."""
    if not (url := url_of(run := checkpoint.parent.parent)):
        return
    with _locked(run):
        files = _source(checkpoint)
        for item in (x for x in items if files and not (checkpoint / x).exists()):
            if (size := size_of(own := inside(files, item))) > _NOTABLE_BYTES:
                warn(f"fetching {size / 2**30:,.1f} GiB of {item} from {url} into {run}.")
            download(Store(url), own, staging := checkpoint / f".{item}")
            (staging / item).rename(checkpoint / item)


def ask_to_keep(checkpoint: Path) -> None:
    """Tell the job that writes a mirror never to prune the checkpoint of which this is a copy."""
    if url := url_of(checkpoint.parents[1]):
        Store(url).write(f"keep/{checkpoint.name}", b"")


def _open(url: str) -> tuple[Store, MirrorIndex]:
    if not (index := read_index(store := Store(url))).files:
        raise UsageError(f"{url} holds no run. Give a URL that a run had as its checkpoint.mirror.")
    return store, index


@contextlib.contextmanager
def _locked(run: Path) -> Iterator[None]:
    make_folder(run, "XDG_CACHE_HOME")
    with filelock.FileLock(run / ".lock"):
        yield


def _fetch_contents(store: Store, index: MirrorIndex, run: Path, without: str) -> None:
    """Replace each file or folder that has changed. Other commands may be reading the rest."""
    versions = read_object(run / _SOURCE)
    now = {x: md5(json.dumps(inside(index.files, x)).encode()) for x in CONTENTS if x != without}
    if not (changed := [name for name in now if versions.get(name) != now[name]]):
        return
    try:
        download(store, inside(index.files, *changed), staging := run / ".fetching")
    except BadFile as error:
        if read_index(store).name == index.name:
            raise Failure(f"the run in {store.url} is damaged: {error}.") from None
        return _fetch_contents(store, read_index(store), run, without)  # Its job has gone on.
    for name in changed:
        if not (staging / name).is_file():
            remove(run / name)
        if (staging / name).exists():
            (staging / name).replace(run / name)
    return write_atomically(run / _SOURCE, json.dumps(versions | now))


def _fetch_records(store: Store, index: MirrorIndex, folder: Path) -> None:
    """Give the copy just the mirror's checkpoints. It has no inventory, since it is not whole."""
    folder.mkdir(exist_ok=True)
    wanted = {str(step): x for step, x in index.checkpoints.items()}
    for path in list(folder.iterdir()):
        if path.name not in wanted or _source(path) != wanted[path.name].files:
            shutil.rmtree(path)

    def fetch(step: str) -> None:
        files, staging = wanted[step].files, folder / f"{step}.tmp"
        small = {name.split("/")[0] for name in files} - {*_ARRAYS, INVENTORY}
        try:
            download(store, inside(files, *small), staging)
        except BadFile as error:
            warn(f"checkpoint {step} in {store.url} is left out: {error}.", once=True)
            return
        write_atomically(staging / _SOURCE, json.dumps(files))
        staging.rename(folder / step)

    in_parallel(fetch, [step for step in wanted if not (folder / step).exists()])


def _source(checkpoint: Path) -> Files:
    stored = read_object(checkpoint / _SOURCE)
    return {name: [Blob(*blob) for blob in blobs] for name, blobs in stored.items()}
