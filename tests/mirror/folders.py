"""Run folders with made-up checkpoints, for the tests of a mirror that need no training."""

import json
import os
import time
from pathlib import Path

from fp8train.config.schema import CheckpointConfig
from fp8train.runs.checkpoint import store
from fp8train.runs.journal import Entry, Journal
from fp8train.runs.mirror import lease
from fp8train.runs.mirror.index import read_index
from fp8train.runs.mirror.outgoing import Outgoing
from fp8train.runs.mirror.snapshot import FolderSnapshot
from fp8train.runs.mirror.uploader import Uploader
from fp8train.stores.store import Store


def begin(run):
    run.mkdir(parents=True, exist_ok=True)
    if not (run / "config.yaml").exists():
        (run / "config.yaml").write_text("{run_dir: run, rules: {}, precision: {}}")
    return run


def save(run, step, val_loss=None):
    """Write a checkpoint whose bytes are no other's."""
    for name in ("manifest/data.json", "weights/d/0", "optimizer/d/0"):
        (path := run / "checkpoints" / str(step) / name).parent.mkdir(parents=True)
        path.write_bytes(os.urandom(100))
    with (run / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": step} | ({"val_loss": val_loss} if val_loss else {})), file=file)


def roll_back(run, step):
    store.discard_after(run, step)
    Journal(run).add(Entry(99, step + 1, "recovered", "", True, step, rules=({"layers": [0]},)))


def files_of(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def steps_in(place):
    if isinstance(place, Path):
        return list(store.list_checkpoints(place))
    return sorted(read_index(Store(place)).checkpoints)


def strays(url):
    """The objects that the index does not name, but for leases."""
    index, names = read_index(Store(url)), Store(url).list()
    known = {index.name, *(blob.name for blob in index.blobs())}
    return [name for name in names.keys() - known if not name.startswith("leases/")]


def damage(url, step, name="weights/d/0"):
    """Change the bytes of one object, of a checkpoint or else of the run, and keep its size."""
    index = read_index(Store(url))
    (blob,) = (index.checkpoints[step].files if step else index.files)[name]
    Store(url).write(blob.name, bytes(blob.size))


def until(happened):
    deadline = time.monotonic() + 120
    while not happened():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Job:
    """One start of a run, whose uploads happen only when a test asks."""

    def __init__(self, run, url, **settings):
        self.run, self.url, self.config = begin(run), url, CheckpointConfig(**settings)
        self.outgoing = Outgoing(run)
        self.uploader = Uploader(Store(url), run, self.outgoing)
        self.uploader.claim(starting=True)

    def save(self, *steps, val_loss=None):
        for step in steps:
            save(self.run, step, val_loss)
            store.prune(self.run, self.config, None, remove=self.outgoing.prune)
        return self

    def send(self, stale=False):
        snapshot = FolderSnapshot.take(self.run, self.config, self.outgoing.pruned)
        self.uploader.send(snapshot, lambda: stale)
        return self

    def end(self):
        lease.release(Store(self.url), self.uploader.job)
        return self
