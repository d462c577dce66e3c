"""`data.path` as a URL gives what the same files give in a folder."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fp8train.config.data import DataSource
from fp8train.data.images import Images
from fp8train.data.notes import Notes
from fp8train.data.readers import remote
from fp8train.data.readers.reader import Reader
from fp8train.stores.store import Listed, Store
from tests.data.test_images import LABELS, MODEL, PIXELS, idx
from tests.data.test_ready_tokens import write_megatron
from tests.helpers import prose
from tests.mirror.folders import Job, files_of


def upload(folder, url):
    for name, content in files_of(folder).items():
        Store(url).write(name, content)


def documents(path, **keys):
    pieces = Reader(DataSource(str(path), **keys)).pieces(Notes())
    return [piece.text or piece.ids.tolist() for piece in pieces]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    rows = b"".join(json.dumps({"text": f"row {n}"}).encode() + b"\n" for n in range(30))
    files = {"a [1].txt": prose(300).encode(), "b/c.jsonl.gz": gzip.compress(rows), "empty": b""}
    files |= {"b.csv": "id;text\n1;Ça va très bien.\n".encode("utf-16"), "b/.hidden": b"no"}
    files |= {"README.md": b"no", "splits/train.jsonl": rows, "splits/test.jsonl": rows[:18]}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    pq.write_table(pa.table({"text": ["one", "two"]}), folder / "b/d.parquet")
    write_megatron(folder / "tokens", [[[1, 2, 3]], [[4, 5]]])
    return folder


def test_files_folders_globs_and_splits(folder, s3, monkeypatch):
    monkeypatch.setattr(remote, "_SMALLEST_BLOCK", 128)
    upload(folder, s3)
    for path in (
        "",
        "/b/",
        "/a [1].txt",
        "/b/*.gz",
        "/**/*.parquet",
        "/b*",
        "/tokens",
        "/tokens.idx",
    ):
        assert documents(s3 + path) == documents(f"{folder}{path}") != [], path
    assert documents(f"{s3}/splits", split="test") == ["row 0"]
    assert documents(f"{s3}/tokens.bin") == [[1, 2, 3], [4, 5]]


def test_a_saved_data_set_is_read_without_what_map_has_cached(tmp_path, url):
    (folder := tmp_path / "saved").mkdir()
    for name in ("data-0", "cache-0"):
        table = pa.table({"text": [name]})
        with pa.ipc.new_stream(str(folder / f"{name}.arrow"), table.schema) as writer:
            writer.write_table(table)
    (folder / "state.json").write_text('{"_data_files": [{"filename": "data-0.arrow"}]}')
    upload(folder, url)
    assert documents(url) == ["data-0"]


def test_images(tmp_path, url):
    (folder := tmp_path / "images").mkdir()
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(idx(PIXELS))
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx(LABELS))
    upload(folder, url)
    ours, theirs = (Images(str(path), MODEL, seed=0).splits["train"] for path in (url, folder))
    assert np.array_equal(ours, theirs)


def test_a_mirror_among_the_data_and_names_that_lead_out_are_skipped(url, tmp_path, monkeypatch):
    Store(url).write("a.txt", b"text")
    Job(tmp_path / "run", f"{url}/runs/a").save(1).send()
    listing, outside = Store.list, dict.fromkeys(["../x.bin", "../x.idx"], Listed(1, ""))
    monkeypatch.setattr(Store, "list", lambda store: listing(store) | outside)
    assert documents(url) == ["text"]


def test_only_what_has_changed_is_fetched(cli, s3, relay):
    for name in "ab":
        Store(s3).write(f"{name}.txt", prose(5000).encode())
    fetched = []

    def counting(piece):
        if piece.startswith(b"GET") and (path := piece.split()[1]).endswith(b".txt"):
            fetched.append(Path(path.decode()).name)
        return piece

    def prepare():
        fetched.clear()
        outcome = cli("prepare", f"data.path={s3}", "data.workers=1", "data.cache_dir=cache")
        assert outcome.code == 0, outcome.err
        return set(fetched)

    relay.up = counting
    assert prepare() == {"a.txt", "b.txt"} and not prepare()
    Store(s3).write("b.txt", prose(5000).upper().encode())
    assert prepare() == {"b.txt"}
    assert any(Path("cache").iterdir()) and not list(Path("cache").rglob("downloads"))
