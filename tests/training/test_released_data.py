"""A run of commit 82cefe9, which dropped its rows' system prompts, and the cache that it left."""

import hashlib
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT, read_metrics, snapshot

pytestmark = pytest.mark.usefixtures("shared_programs")


@pytest.fixture
def train(cli, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/82cefe9_chat", tmp_path, dirs_exist_ok=True)
    return ["train", *Path("overrides.txt").read_text().split(), "steps=8", "run_dir=run"]


def restore_cache():
    """Put it under the name that the release gives it for chats.jsonl, as that file is here."""
    path = Path("chats.jsonl").resolve()
    files = [[str(path), path.stat().st_size, path.stat().st_mtime_ns]]
    key = [
        1,
        {"from": files, "text_field": None, "encoding": None},
        "bytes/documents/c39372da40ef542c",
    ]
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    shutil.copytree("tokens", f"cache/tokens/{name}")


def follows_the_release():
    theirs = json.loads(Path("losses.json").read_text())
    return np.allclose([row["loss"] for row in read_metrics("run")], theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("field", ["system", pytest.param("images", marks=pytest.mark.slow)])
def test_it_finishes_from_its_old_cache(cli, train, field):
    """Whether today's reader takes the field that was dropped, or refuses it."""
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("system", field))
    restore_cache()
    outcome = cli(*train)
    assert outcome.code == 0 and "goes on from its old cache" in outcome.err
    assert follows_the_release()


@pytest.mark.slow
def test_it_needs_no_cache_where_the_tokens_are_the_same(cli, train):
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("system", "source"))
    outcome = cli(*train)
    assert outcome.code == 0 and "cache" not in outcome.err and follows_the_release()


def test_with_no_old_cache_it_shows_the_command_that_goes_on(cli, train):
    restore_cache()
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text() * 2)  # It is of another file.
    before, outcome = snapshot("run"), cli(*train)
    assert outcome.code == 2 and snapshot("run") == before
    command = shlex.split(outcome.err.splitlines()[-1])
    assert command[-2:] == ["branch_from=run", "run_dir=run-2"]
    assert cli(*command[1:]).code == 0
    assert [row["step"] for row in read_metrics("run-2")] == [5, 6, 7, 8]
