"""Hub data sets, through the real `datasets` client and a stand-in for the Hub."""

import gzip
import hashlib
import io
import json
import logging
import zipfile
from pathlib import Path

import datasets
import huggingface_hub
import pyarrow.parquet
import pytest

from tests.data.helpers import corpus_of, tokens
from tests.data.hub_server import serving
from tests.data.test_cache import LARGE, stream
from tests.inference.test_bad_input import refused

TEXTS = [f"row number {n}" for n in range(40)]
HELD_OUT = ["held out"] * 3


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), out, row_group_size=4)
    return out.getvalue()


def zipped(texts):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("rows.jsonl", lines(texts))
    return out.getvalue()


FORMS = {
    "jsonl": lines,
    "json.gz": lambda texts: gzip.compress(lines(texts)),
    "parquet": parquet,
    "csv": lambda texts: "\n".join(["text", *texts]).encode(),
    "txt": lambda texts: "\n".join(texts).encode(),
    "zip": zipped,
}


def shards(suffix="jsonl"):
    own = {f"train-0000{n}-of-00004": TEXTS[10 * n : 10 * n + 10] for n in range(4)}
    own["validation-00000-of-00001"] = HELD_OUT
    return {f"data/{name}.{suffix}": FORMS[suffix](texts) for name, texts in own.items()}


@pytest.fixture
def hub(cli, monkeypatch, tmp_path):
    with serving(shards()) as server:
        constants, url = huggingface_hub.constants, server.url
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "hf")}
        for name, value in (settings | {"HUGGINGFACE_CO_URL_TEMPLATE": template}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        # With the last two, `datasets` would also ask other hosts.
        for name in ("HF_HUB_OFFLINE", "HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"):
            monkeypatch.setattr(datasets.config, name, False)
        for name, value in {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "NO_PROXY": "*"}.items():
            monkeypatch.setenv(name, value)  # for the workers
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        yield server


def read(**options):
    return bytes(tokens(corpus_of(4, **{"path": "org/open", "workers": 1} | options)))


def fetched(hub):
    """The numbers of the training files that were asked for."""
    return [int(name[11:16]) for name, _ in hub.served if name.startswith("data/train")]


@pytest.mark.parametrize("suffix", FORMS)
def test_several_files_give_the_rows_that_datasets_gives(hub, suffix):
    hub.files = shards(suffix)
    assert read() == stream(TEXTS)
    theirs = datasets.load_dataset("org/open", split="train", streaming=True)
    assert [row["text"] for row in theirs] == TEXTS
    hub.faults[""] = [500] * 9
    assert read() == stream(TEXTS) and len(hub.faults[""]) == 9  # A restart asks nothing.
    assert not list(Path("cache").rglob("downloads"))


@pytest.mark.parametrize(
    ("options", "wanted", "files"),
    [
        ({"max_tokens": 50}, stream(TEXTS)[:50], {0}),
        ({"max_tokens": 200}, stream(TEXTS)[:200], {0, 1}),
        ({"files": "data/train-0000[13]*"}, stream(TEXTS[10:20] + TEXTS[30:]), {1, 3}),
        ({"split": "train[:3]"}, stream(TEXTS[:3]), {0}),
        ({"split": "train[8:15]"}, stream(TEXTS[8:15]), {0, 1}),
        ({"split": "train[-5:]+validation"}, stream(TEXTS[-5:] + HELD_OUT), {0, 1, 2, 3}),
        ({"split": "train[30%:80%]"}, stream(TEXTS[12:32]), {0, 1, 2, 3}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_part_fetches_only_its_files(hub, suffix, options, wanted, files):
    hub.files = shards(suffix)
    assert read(**options) == wanted and set(fetched(hub)) == files


def test_a_card_gives_subsets_and_the_rows_of_a_percentage(hub):
    card = {
        "configs": [{"config_name": "en", "data_files": [{"split": "train", "path": "data/t*"}]}],
        "dataset_info": [{"config_name": "en", "splits": [{"name": "train", "num_examples": 40}]}],
    }
    hub.files["README.md"] = f"---\n{json.dumps(card)}\n---\n".encode()
    assert read(subset="en", split="train[:10%]") == stream(TEXTS[:4]) and set(fetched(hub)) == {0}


def test_val_split_names_the_held_out_rows(hub, notices):
    def held_out(**options):
        span = corpus_of(4, path="org/open", workers=1, **options).parts["data"].held_out
        return bytes(span.cache.read(span.start, span.stop).tolist())

    assert held_out(val_split="validation", files="data/train*") == stream(HELD_OUT)
    assert held_out(split="train[2:]", val_split="train[:2]") == stream(TEXTS[:2]) and not notices
    part = corpus_of(4, path="org/open", workers=1, val_split="train[:2]").parts["data"]
    assert bytes(part.train.cache.read(0, len(part.train)).tolist()) == stream(TEXTS[2:])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("data.path=org/gated", "is gated"),
        ("data.path=org/unknown", "did not load as a Hub data set"),
        ("data.path=org/open data.split=test", 'no split "test"'),
        ("data.path=org/open data.split=train[a]", "such as train[:1000]"),
        ("data.path=org/open data.files=nothing/*", "none of its files matches"),
        ("data.path=org/open data.subset=fr", "fr"),
    ],
)
def test_what_cannot_be_read(cli, hub, settings, cause):
    refused(cli("prepare", *settings.split()), cause)


def test_a_token_opens_a_gated_set_and_a_broken_record_is_named(cli, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "right")
    assert read(path="org/gated") == stream(TEXTS)
    hub.files["data/train-00002-of-00004.jsonl"] += b"{broken"
    refused(
        cli("prepare", "data.path=org/open"), "org/open/data/train-00002-of-00004.jsonl, line 11"
    )


@pytest.mark.parametrize("fault", ["drop", 429, 503])
@pytest.mark.parametrize("where", ["GET .*train-00002", "/tree/", "/revision/|README"])
def test_a_passing_fault_is_retried(hub, fault, where):
    hub.faults[where] = [fault] * 2
    assert read() == stream(TEXTS) and not hub.faults[where]
    assert fetched(hub) == [0, 1, 2, 3]


def test_the_listing_waits_as_long_as_the_hub_asks(hub, notices):
    hub.faults["/revision/"], hub.wait = [503], 77
    assert read() == stream(TEXTS) and "Trying again in 77 s" in str(notices)


@pytest.mark.parametrize(("status", "code"), [(401, 2), (403, 2), (404, 2), (429, 1), (503, 1)])
def test_only_a_fault_that_may_pass_exits_1(cli, hub, status, code):
    hub.faults[""] = [status] * 999
    assert cli("prepare", "data.path=org/open").code == code


def test_a_fault_in_an_archive_is_retried(hub):
    hub.files, hub.faults["GET .*train-00002"] = shards("zip"), ["drop", 503]
    assert read() == stream(TEXTS) and not hub.faults["GET .*train-00002"]


def test_datasets_is_left_as_it_was(hub):
    logger, hub.files = logging.getLogger("datasets"), shards("zip")
    before = logger.level, datasets.is_progress_bar_enabled()
    assert read() == stream(TEXTS)
    assert (logger.level, datasets.is_progress_bar_enabled()) == before == (logging.WARNING, True)


def test_a_lasting_fault_exits_1_and_loses_no_work(cli, hub, capfd):
    hub.files = {"train.jsonl": lines(LARGE)}
    command = ["prepare", "data.path=org/open", "data.cache_dir=cache", "--json"]
    hub.faults[f"bytes={2**23}-"] = ["drop"] * 7
    outcome = cli(*command, "data.workers=1")
    assert outcome.code == 1 and outcome.err.count("error: ") == 1
    assert "What is done is kept" in outcome.err
    hub.faults[f"bytes={2**23}-"] = [429]
    outcome = cli(*command, "data.workers=2")
    assert "429" in capfd.readouterr().err  # The client in a worker says that it tries again.
    assert (
        json.loads(outcome.out)["sources"][0]["digest"] == hashlib.sha256(stream(LARGE)).hexdigest()
    )
    assert sorted(start for _, start in hub.served) == [0, 2**20, 2**21, 2**22, 2**23]


def test_the_start_of_a_large_file_is_all_that_show_fetches(cli, hub):
    hub.files = {"train.jsonl": lines(LARGE)}
    assert "document 2" in cli("prepare", "data.path=org/open", "--show", 2).out
    assert max(start for _, start in hub.served) < 2**22
