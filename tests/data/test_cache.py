"""The token cache: what is built once, by how many workers, and what survives a fault."""

import gzip
import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from benchmarks import processes
from fp8train.config.data import WeightedSource
from fp8train.data import packing
from fp8train.data.cache import tokens as stored
from fp8train.data.encoders import Encoder
from fp8train.data.readers import data_file, decoding
from fp8train.errors import UsageError
from fp8train.tracking import data_progress
from tests.data.helpers import corpus_of, tokens, turns, write_lines
from tests.helpers import ROOT, prose

TEXTS = [f"{n} {prose(n % 50)}" for n in range(200)]


def stream(texts):
    return b"".join(text.encode() + b"\xff" for text in texts)


@pytest.fixture
def encoded(tmp_path, monkeypatch):
    """The pieces that this process has tokenized. Its chunks are small, and data/ has two files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(data_file, "BATCH_CHARS", 500)
    monkeypatch.setattr(decoding, "CHUNK_BYTES", 200)
    Path("data").mkdir()
    write_lines("data/a.jsonl", [{"text": text} for text in TEXTS[:100]])
    write_lines("data/c.jsonl", [{"text": text} for text in TEXTS[100:]])
    seen, encode = [], Encoder.encode
    monkeypatch.setattr(
        Encoder, "encode", lambda *a: seen.extend(x.text for x in a[1]) or encode(*a)
    )
    return seen


def read(**options):
    return bytes(tokens(corpus_of(**{"path": "data", "workers": 1} | options)))


def test_only_a_new_or_a_changed_file_is_tokenized(encoded):
    assert read() == stream(TEXTS) and encoded == TEXTS
    encoded.clear()
    assert read() == stream(TEXTS) and read(path="data/c.*") == stream(TEXTS[100:])
    Path("data/b.txt").write_text("new")
    assert read() == stream([*TEXTS[:100], "new", *TEXTS[100:]])
    Path("data/b.txt").write_text("edited")
    assert read() == stream([*TEXTS[:100], "edited", *TEXTS[100:]])
    assert encoded == ["new", "edited"]


def test_a_broken_record_is_refused_and_what_came_before_is_kept(encoded):
    whole = Path("data/c.jsonl").read_text()
    Path("data/c.jsonl").write_text(whole.replace('"170 ', "170 "))
    with pytest.raises(UsageError, match=r"c\.jsonl, line 71"):
        read()
    encoded.clear()
    Path("data/c.jsonl").write_text(whole)
    assert read() == stream(TEXTS) and encoded == TEXTS[100:]


@pytest.mark.parametrize("most", [30, 1000, 2900, 4000, 10**6])
def test_max_tokens_stops_there_and_reads_little_more(encoded, most):
    corpus = corpus_of(path="data", max_tokens=most, workers=1)
    wanted = stream(TEXTS)[:most]
    assert bytes(tokens(corpus)) == wanted
    assert corpus.describe(1)[0]["documents"] == wanted[:-1].count(255) + 1
    assert len(stream(encoded)) < most + 1500
    assert read() == stream(TEXTS) and encoded == TEXTS  # A larger budget goes on from there.


def test_max_tokens_cuts_no_conversation(encoded):
    write_lines("chats.jsonl", [{"messages": turns("a", "b")}] * 50)  # of 22 tokens each
    (source,) = corpus_of(32, path="chats.jsonl", max_tokens=100).describe(1)
    assert (source["tokens"], source["documents"], source["conversations"]) == (88, 4, 4)
    with pytest.raises(UsageError, match="raise max_tokens"):
        corpus_of(32, path="chats.jsonl", max_tokens=21)


@pytest.mark.parametrize("damage", ["cut", "changed", "rotted", "missing"])
def test_damaged_chunks_are_built_again(encoded, damage, monkeypatch, notices):
    read()
    (blob,) = Path("cache").rglob("*.bin")
    content, written = blob.read_bytes(), blob.stat().st_mtime_ns
    blob.write_bytes(content[:-500] if damage == "cut" else content.replace(b"151 ", b"??? "))
    os.utime(blob, ns=(written + (damage == "changed"),) * 2)
    if damage == "missing":
        blob.unlink()
    if damage != "rotted":  # The rest is noticed in a cache of any size.
        monkeypatch.setattr(stored, "ALWAYS_HASHED_BYTES", 0)
    encoded.clear()
    assert read() == stream(TEXTS) and "building it again" in notices[-1]
    assert 0 < len(encoded) < 50 or damage == "missing"


@pytest.mark.parametrize("pattern", ["*.json", "*.extents", "*.jsonl"])
def test_a_cut_index_or_journal_loses_no_token(encoded, pattern):
    read()
    for path in [*Path("cache").rglob(pattern), *Path("cache").rglob("*.json")]:
        path.write_bytes(path.read_bytes()[:-9])
    assert read() == stream(TEXTS) and encoded == TEXTS


def test_a_start_reads_no_token_and_packs_nothing(encoded, monkeypatch):
    write_lines("data/d.jsonl", [{"messages": turns("a", "b")}] * 9)
    monkeypatch.setattr(stored, "ALWAYS_HASHED_BYTES", 0)
    first = corpus_of(64, path="data", workers=1, val_path="data/a.jsonl")
    with monkeypatch.context() as patch:
        for owner, name in ((stored.TokenCache, "read"), (packing, "_pack"), (Encoder, "encode")):
            patch.setattr(owner, name, None)
        again = corpus_of(64, path="data", val_path="data/a.jsonl")
    assert again.batch(again.start(), 9)[0].tolist() == first.batch(first.start(), 9)[0].tolist()


def test_a_large_text_beside_conversations_is_tokenized_once(encoded):
    write_lines("z.jsonl", [{"messages": turns("a", "b")}] * 9)
    sources = {"a": WeightedSource("data"), "z": WeightedSource("z.jsonl")}
    assert corpus_of(64, sources=sources, workers=1).packed
    assert list(filter(None, encoded)) == TEXTS


def test_progress_gives_the_rate_and_the_time_left(monkeypatch, capsys):
    clock = iter([0, 0, 20])
    monkeypatch.setattr(data_progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with data_progress.tokenizing() as report:
        report("tokenizing a", 0, 0.0)
        report("tokenizing a", 50_000_000, 0.25)
    assert capsys.readouterr().err == "tokenizing a: 25%  50,000,000 tokens, 2.5M/s, 0:01:00 left\n"


LARGE = [f"{n} é {'words and more words. ' * (n % 90)}" for n in range(9000)]  # five chunks


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.parquet", "a.txt"])
def test_workers_share_one_file_and_give_the_same_tokens(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    rows, texts = [{"text": text} for text in LARGE], LARGE
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    if name == "a.parquet":
        table = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, name, row_group_size=5000, compression="none")
    else:
        texts = ["\n".join(LARGE)] if name == "a.txt" else texts
        table = "text\n" + "\n".join(LARGE)
        forms = {"a.json": json.dumps(rows), "a.csv": table, "a.txt": texts[0]}
        Path(name).write_bytes(forms[name].encode() if name in forms else lines)
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(lines, 0))
    (source,) = corpus_of(path=name, workers=3).describe(1)
    assert source["digest"] == hashlib.sha256(stream(texts)).hexdigest()
    assert source["documents"] == len(texts)
    assert sum(blob.stat().st_size > 2**19 for blob in Path("cache").rglob("*.bin")) == 3


def test_workers_do_not_run_the_users_script_again(tmp_path):
    """It has no `__main__` guard; and when it comes from standard input, no file."""
    script = """
import signal
from fp8train.data.cache.workers import run_in_workers
handlers = list(map(signal.getsignal, signal.valid_signals()))
print(sorted(run_in_workers(range, [(1,), (2,)], 2), key=str))
assert handlers == list(map(signal.getsignal, signal.valid_signals()))
"""
    (tmp_path / "mine.py").write_text(script)
    for source in (tmp_path / "mine.py", "-"):
        options = {"input": script, "text": True, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
        printed = subprocess.check_output([sys.executable, source], **options)
        assert printed == "[(0, 0), (0, None), (1, 0), (1, 1), (1, None)]\n"


def write_chats(count):
    """Write two files of conversations, and return the command that prepares them."""
    texts = [" ".join(LARGE[n : n + 4]) for n in range(0, 4 * count, 4)]
    for name in "ab":
        write_lines(f"{name}.jsonl", [{"messages": turns(name + x, x)} for x in texts])
    return ["prepare", f"data.path={Path.cwd()}/?.jsonl", "seq_len=16384", "--json"]


def start(*arguments, **options):
    command = [sys.executable, "-m", "fp8train", *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def written():
    """The chunks of conversations in the cache, each as often as it was written."""
    lines = (x for path in Path("cache").rglob("*.jsonl") for x in path.read_text().splitlines())
    return [(x[0], x[1]) for x in (json.loads(line[9:]) for line in lines) if x[7] > 2**19]


@pytest.mark.slow
def test_a_kill_a_dead_worker_and_a_full_disk_lose_nothing(cli):
    chats = write_chats(2000)  # 16 chunks: each of three faults must come while some are left.
    wanted = json.loads(cli(*chats, "data.cache_dir=other", "data.workers=1").out)["sources"][0]
    command = [*chats, "data.cache_dir=cache", "data.workers=2"]

    def full():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    process = start(*command, preexec_fn=full)
    assert process.communicate()[1].count("\n") == 1 and process.returncode == 1
    for victim in ("worker", "command", "interrupt"):
        process, before = start(*command, start_new_session=True), len(written())
        while len(written()) == before:
            assert process.poll() is None
            time.sleep(0.01)
        workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        if victim == "interrupt":
            os.killpg(process.pid, signal.SIGINT)
        else:
            os.kill(int(workers[0]) if victim == "worker" else process.pid, signal.SIGKILL)
        error = process.communicate(timeout=20)[1]  # It returns once no worker is left.
        code, said = {
            "worker": (1, "killed by SIGKILL"),
            "command": (-9, ""),
            "interrupt": (130, ""),
        }[victim]
        assert process.returncode == code and said in error and error.count("\n") == (code > 0)
    found = json.loads(cli(*command).out)["sources"][0]
    assert found | {"cache": ""} == wanted | {"cache": ""}
    assert len(set(written())) == len(written())


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_the_hosts_of_a_job_share_the_work(cli, tmp_path, shared):
    chats = [*write_chats(800), "data.workers=1"]
    wanted = json.loads(cli(*chats, "data.cache_dir=other").out)["sources"][0]["digest"]
    folder = "" if shared else "${oc.env:FP8TRAIN_PROCESS_ID}"
    group = processes.start([*chats, f"data.cache_dir={tmp_path}/cache/{folder}"], tmp_path, 2)
    assert [process.wait() for process in group] == [0, 0], group[0].output
    assert wanted in group[0].output
    assert len(written()) == len(set(written())) * (1 if shared else 2)
    assert sum(blob.stat().st_size > 2**22 for blob in Path("cache").rglob("*.bin")) >= 2
