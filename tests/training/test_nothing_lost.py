"""Awkward paths, saves that cannot be read, and checkpoints that must stay."""

import shutil
from pathlib import Path

import pytest

from fp8train.errors import UsageError
from fp8train.runs.checkpoint import files, paths
from fp8train.runs.checkpoint.store import list_checkpoints
from fp8train.runs.folder import check_run_dir
from tests.helpers import curve, snapshot

pytestmark = pytest.mark.usefixtures("shared_programs")

WORKING = """a{b,c} * ? #1 50%41 "it's" café ] [ $x:|"""


def test_an_awkward_path_resumes_to_the_same_losses(cli, tiny, original, halfway):
    place = shutil.copytree(halfway, f"{WORKING}/{WORKING}")  # Each save is also read back.
    assert "resumed at step 4" in cli(*tiny, "steps=6", f"run_dir={place}").out
    assert curve(place) == curve(original)


@pytest.mark.parametrize("name", ["a\\b", "x.__lock", "a**b", "gs:"])
def test_orbax_cannot_serve(tmp_path, name):
    for path in (tmp_path / name, tmp_path / name / "run"):
        with pytest.raises(UsageError, match=r"^checkpoints cannot be written"):
            check_run_dir(str(path))


def test_such_a_path_is_refused_at_once(cli, tiny, monkeypatch):
    name = "run[1]"
    for arguments in (
        [f"run_dir=./{name}"],
        [f"run_dir=./{name}/run"],
        ["-m", f"run_dir=./{name}"],
    ):
        outcome = cli(*tiny, *arguments)
        assert outcome.code == 2 and outcome.err.startswith("error: checkpoints cannot be written")
    assert not list(Path().iterdir())
    Path(name).mkdir()
    monkeypatch.chdir(name)
    assert cli(*tiny).code == cli("compare", *tiny[1:], "precision=fp8").code == 2
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_link_leads_around_such_a_path(cli, tiny, original, halfway, tmp_path):
    shutil.copytree(halfway, "a[1]/run")
    Path("link").symlink_to("a[1]")
    assert cli(*tiny, "steps=6", f"run_dir={tmp_path}/link/run").code == 0
    assert curve("a[1]/run") == curve(original)


def test_a_run_that_was_moved_to_such_a_path_is_not_called_damaged(cli, done):
    moved = done.rename(done.with_name("a\\b"))
    assert "holds a backslash. Rename" in cli("export", moved, "--out", "model").err


@pytest.mark.parametrize(
    "arguments",
    [
        "run_dir=gs://bucket/run",
        "run_dir=s3://bucket/run -m",
        "data.cache_dir=s3://bucket/run",
    ],
)
def test_a_url_is_refused(cli, tiny, arguments):
    outcome, (key, url) = cli(*tiny, *arguments.split()), arguments.split()[0].split("=")
    assert outcome.code == 2 and outcome.err.startswith(f"error: {key} is the URL {url}")
    assert "Mount the bucket" in outcome.err
    assert not list(Path().iterdir())


def test_nothing_is_pruned_for_a_checkpoint_that_does_not_read_back(
    cli, tiny, halfway, monkeypatch
):
    """With the check of the path taken away, Orbax really does write one that it cannot read."""
    monkeypatch.setattr(paths, "_UNWRITABLE", {})
    run = halfway.rename(halfway.with_name("run[1]"))
    kept = {step: snapshot(path) for step, path in list_checkpoints(run).items()}
    outcome = cli(*tiny, "steps=6", f"run_dir={run}", "checkpoint.keep=1")
    assert outcome.code == 1 and "Earlier checkpoints are whole" in outcome.err
    assert {step: snapshot(path) for step, path in list_checkpoints(run).items()} == kept


def test_nor_for_one_that_holds_other_values(cli, tiny, halfway, monkeypatch):
    write = files.start_writing

    def swapping(path, items, records):
        weights = items["weights"] | {"layers.mlp.up": items["weights"]["layers.mlp.gate"]}
        return write(path, items | {"weights": weights}, records)

    monkeypatch.setattr(files, "start_writing", swapping)
    outcome = cli(*tiny, "steps=6", f"run_dir={halfway}", "checkpoint.keep=1")
    assert outcome.code == 1 and "layers.mlp.up does not read back" in outcome.err
    assert list(list_checkpoints(halfway)) == [2, 4]


@pytest.mark.slow
def test_final_checkpoints_and_those_kept_for_good_outlast_later_settings(cli, tiny):
    command = [*tiny, "run_dir=run", "checkpoint.keep=1"]
    assert cli(*command, "steps=3", "checkpoint.keep_every=2").code == 0
    assert cli(*command, "steps=5").code == cli(*command, "steps=6").code == 0
    assert list(list_checkpoints(Path("run"))) == [2, 3, 5, 6]
