"""`branch_from`."""

import shutil
from pathlib import Path

import pytest

from fp8train.config.data import WeightedSource
from fp8train.runs.branch import branched
from fp8train.runs.checkpoint.manifest import Manifest, Progress, read_manifest, read_progress
from tests.data.helpers import corpus_of
from tests.helpers import curve, prose, read_summary, snapshot

pytestmark = pytest.mark.usefixtures("shared_programs")


def test_with_its_parents_settings_it_repeats_them_bit_for_bit(cli, tiny, original, done):
    before, command = snapshot(done), [*tiny, "steps=6", f"branch_from={done}@2", "run_dir=branch"]
    outcome = cli(*command)
    assert (outcome.code, outcome.err) == (0, "") and "branched at step 2" in outcome.out
    assert curve("branch") == curve(done)[2:] and snapshot(done) == before
    ours, theirs = (read_manifest(run / "checkpoints/6") for run in (Path("branch"), done))
    assert ours == theirs and read_summary("branch")["tokens"] == read_summary(done)["tokens"]

    for folder in (done, "branch/checkpoints/4", "branch/checkpoints/6"):
        shutil.rmtree(folder)
    assert "resumed at step 2" in cli(*command).out  # It needs its parent no more.
    assert curve("branch") == curve(original)[2:]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("branch_from=done run_dir=done steps=9", "never writes to its parent"),
        ("branch_from=done@2 run_dir=done/anneal", "never writes to its parent"),
        ("branch_from=done@3", "Choose from: 2, 4, 6"),
        ("branch_from=done steps=6", "it counts from the parent's start"),
        ("branch_from=done@4 tokens=300", "after 256 tokens"),
        ("branch_from=done model.width=32", "model.width: 16 -> 32"),
        ("branch_from=done init_from=done", "both say where the run starts"),
    ],
)
def test_what_cannot_work_is_refused(cli, tiny, done, settings, message):
    before = snapshot(done)
    outcome = cli(*tiny, *settings.split())
    assert outcome.code == 2 and message in outcome.err
    assert snapshot(done) == before and not list(Path().glob("runs/*"))


def test_shared_sources_go_on_and_the_new_mixture_holds_from_the_first_batch(tmp_path, notices):
    def corpus(**sources):
        for text, _ in sources.values():
            (tmp_path / text).write_text(prose(4000).replace("the", text))
        given = {n: WeightedSource(str(tmp_path / t), weight=w) for n, (t, w) in sources.items()}
        found = corpus_of(8, sources=given, cache_dir=None)
        return found, Manifest(found.identity(), {"recipe": "wide"}, {})

    parent, theirs = corpus(web=("WEB", 3), code=("COD", 1))
    position = parent.batch(parent.start(), 40)[1]
    at = Progress(5, position)
    assert branched(at, theirs, theirs) == at and not notices

    branch, ours = corpus(renamed=("WEB", 1), books=("BOO", 1))
    start = branched(at, theirs, ours)
    assert (start.rows, start.tokens(8)) == ({"renamed": 30, "books": 0}, 40 * 8)
    rows, after = branch.batch(start.rows, 8, fork=start.fork)
    assert after == {"renamed": 34, "books": 4} and "books" in notices[0]
    only_web = corpus(web=("WEB", 1))[0]
    assert rows[1::2].tolist() == only_web.batch({"web": 30}, 4)[0].tolist()

    later = Progress(6, after, fork=start.fork)
    assert branched(later, ours, ours) == later  # a branch of the branch


@pytest.mark.slow
def test_an_anneal_on_other_data_in_fp8_resumes_exactly(cli, tiny, original, corpus):
    Path("new.txt").write_text(prose(5000).upper())
    sources = [f"data.sources.old.path={corpus}", "data.sources.new.path=new.txt"]
    anneal = [*tiny[:-1], *sources, "optimizer.schedule=wsd", "optimizer.decay_steps=4"]
    anneal += [f"branch_from={original}@4", "tokens=512", "precision=fp8", "run_dir=anneal"]
    assert "starts with new scales" in cli(*anneal).err
    unbroken = curve("anneal")
    assert [row[0] for row in unbroken] == [5, 6, 7, 8] and unbroken[-1][3] < unbroken[0][3] / 2
    assert read_progress(Path("anneal/checkpoints/8")).rows == {"old": 24, "new": 8}
    shutil.rmtree("anneal/checkpoints/8")
    assert cli(*anneal).code == 0 and curve("anneal") == unbroken
