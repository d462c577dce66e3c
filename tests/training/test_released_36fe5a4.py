"""Run folders as commit 36fe5a4 wrote them. Never regenerate these: users hold their like."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fp8train.config.data import DataConfig
from fp8train.data.cache.tokens import EXTENT, CacheManifest, TokenCache
from fp8train.data.readers.data_file import key_of
from fp8train.data.sources import Sources
from fp8train.data.tokenizer import load_tokenizer
from tests.helpers import ROOT, read_metrics, snapshot

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_programs")]


def restore_cache():
    """The LoRA run's chats have a call that is now read otherwise, and copies of those held out."""
    sources = Sources(DataConfig("chats.jsonl"), load_tokenizer("base"))
    reader = sources.readers["data", False]
    folder = Path("cache/tokens", key_of(2, reader.home(), sources.encoder(True).fingerprint))
    shutil.copytree("tokens", folder)
    (index,) = folder.glob("*.json")
    stored, extents = (
        json.loads(index.read_text()),
        np.fromfile(index.with_suffix(".extents"), EXTENT),
    )
    cache = TokenCache(folder, CacheManifest(**stored["manifest"]), list(stored["blobs"]), extents)
    cache.save(folder / f"{key_of(reader.fingerprint())}.json")


@pytest.mark.parametrize("run", ["lora", "experts", "muon"])
def test_it_is_done_and_resumes_to_the_same_losses(cli, tmp_path, run):
    shutil.copytree(ROOT / "tests/fixtures/36fe5a4", tmp_path, dirs_exist_ok=True)
    restore_cache()
    train = ["train", *Path(f"{run}.txt").read_text().split(), f"run_dir={run}"]
    before, theirs = snapshot(run), read_metrics(run)
    assert "has finished" in (outcome := cli(*train)).out, outcome.err
    assert snapshot(run) == before

    shutil.rmtree(f"{run}/checkpoints/{len(theirs)}")
    Path(run, "summary.json").unlink()
    outcome = cli(*train)
    assert "resumed at step 4" in outcome.out and "differ from" not in outcome.err, outcome.err
    ours = read_metrics(run)
    # That release's own losses: another compiler may round otherwise.
    np.testing.assert_allclose([x["loss"] for x in ours], [x["loss"] for x in theirs], atol=3e-3)
    assert ours[-1]["val_loss"] == pytest.approx(theirs[-1]["val_loss"], abs=3e-3)
    assert run != "lora" or "has finished" in cli(*train).out
    assert (
        cli(
            "export", run, "--step", "best", "--out", "model", *["--base", "base"] * (run == "lora")
        ).code
        == 0
    )
