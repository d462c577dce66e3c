"""Reports of made-up runs, which the real loggers write."""

import json
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from fp8train.runs.folder import RunFolder
from fp8train.runs.journal import Entry, Journal
from fp8train.tools.report import events, findings
from fp8train.tools.report.runs import LoggedRun, _spent
from fp8train.tracking.tensors import Tensor
from fp8train.tracking.tracker import Record, RunInfo
from fp8train.tracking.trackers.jsonl import JsonLines
from fp8train.tracking.trackers.tensorboard import Board
from tests.helpers import ROOT, small_config

HOSTILE = "<img src=x onerror=alert(1)> $x^$ {{7*7}} \"é'"
PLANTED = Tensor("mlp.down", "input", 1)


def log(run, steps, underflow, loss=2.0):
    metrics, board = (kind(RunInfo(run, {}, steps[0] - 1)) for kind in (JsonLines, Board))
    for step in steps:
        row = {"step": step, "loss": loss + 1 / step, "val_loss": loss}
        shares = {"overflow": np.array([0, 1e-4, np.nan])}
        shares["underflow"] = np.array([0.01, underflow * (step > 5), np.nan])
        metrics.log(Record(step, row))
        board.log(Record(step, row, {"mlp.down/input": shares}))
    found = {"error": np.array([0.03, 0.4]), "outrun": np.array([1, 2.0])}
    board.log_diagnostics(steps[-1], {"mlp.down/input": found | {"exponents": np.eye(2, 48, 20)}})
    board.close()


def made_up(run, *overrides, underflow=0.5, loss=2.0):
    run.mkdir()
    RunFolder(run).write_config(small_config(*overrides))
    log(run, range(1, 21), underflow, loss)
    return run


def test_the_history_is_what_was_logged_last(tmp_path):
    run = made_up(tmp_path / "run")
    log(run, range(11, 16), underflow=0.25)  # as a run does that resumes from step 10
    history = LoggedRun(run).history
    assert history.steps.tolist() == list(range(1, 16))
    assert history.tensors == [PLANTED._replace(layer=0), PLANTED]
    assert history.shares["underflow"][:, 1].tolist() == [0] * 5 + [0.5] * 5 + [0.25] * 5
    assert (history.diagnosed, history.outrun[PLANTED]) == (15, 2)
    assert history.exponents[PLANTED] == {-18: 1}
    assert findings.standings(LoggedRun(run))[0] == (
        PLANTED,
        "underflow",
        0.25,
        0.5,
        1.25,
        6,
        None,
    )


def test_a_long_history_is_sampled_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MOST_STEPS", 3)
    history = LoggedRun(made_up(tmp_path / "run")).history
    assert (history.steps.tolist(), history.logged) == ([1, 10, 20], 20)


def test_files_cut_anywhere_still_give_what_is_whole(tmp_path):
    run = made_up(tmp_path / "run")
    Journal(run).add(Entry(9, 6, "warned", "words", True, 0))
    whole = {p: p.read_bytes() for p in [*run.glob("tensorboard/*"), *run.glob("*.jsonl")]}
    for share in np.linspace(0, 0.99, 40):
        for path, content in whole.items():
            path.write_bytes(content[: int(share * len(content))])
        cut = LoggedRun(run)
        for steps in (cut.history.steps, cut.loss[0]):
            assert steps.tolist() == list(range(1, len(steps) + 1))
            assert abs(len(steps) - 20 * share) < 5


def test_runs_that_have_just_begun_or_diverged_and_one_of_format_1(cli, tmp_path):
    (begun := tmp_path / "begun").mkdir()
    RunFolder(begun).write_config(small_config())
    diverged = made_up(tmp_path / "diverged", loss=np.inf)
    (diverged / "summary.json").write_text('{"status": "diverged"}')
    outcome = cli("report", begun, diverged, ROOT / "tests/fixtures/format_1/run", "--json")
    assert outcome.code == 0, outcome.err
    page = Path(json.loads(outcome.out)["report"]).read_text()
    assert "running, or killed" in page
    assert "<td>diverged" in page


def test_what_is_no_run_or_no_place_for_a_page_is_refused(cli, tmp_path):
    run = made_up(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    for arguments, cause in (
        (["nowhere"], "is not a folder"),
        (["empty"], "has no config.yaml"),
        ([run, "--out", "empty"], "is a folder"),
        ([run, "--out", run / "metrics.jsonl"], "is no web page"),
    ):
        outcome = cli("report", *arguments)
        assert (outcome.code, cause in outcome.err) == (2, True)


def test_in_a_browser_the_page_is_whole_and_users_text_stays_text(cli, chromium, tmp_path):
    baseline = made_up(tmp_path / "wide", "precision=bf16", underflow=0)
    run = made_up(tmp_path / HOSTILE, "data.path=</td><script>alert(2)</script>", loss=2.1)
    Journal(run).add(Entry(9, 6, "recovered", HOSTILE, True, 0))
    (run / "samples.jsonl").write_text(json.dumps({"step": 5, "prompt": "p", "text": HOSTILE}))
    assert cli("report", baseline, run, "--out", "page.html").code == 0

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        seen = []
        for event in ("dialog", "pageerror", "console", "request"):
            page.on(event, lambda what: seen.append(getattr(what, "url", what)))
        page.goto(address := (tmp_path / "page.html").as_uri())
        assert seen == [address]
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == 7  # losses, costs and gaps; for each run, heat maps and histograms
        assert min(widths) > 500
        for section in ("#runs", "#guard", "#samples"):
            assert HOSTILE in page.inner_text(section)
        assert "</td><script>alert(2)</script>" in page.inner_text("#settings")
        assert page.locator("script").count() == 0
        page.locator("#ranges summary").nth(1).click()
        assert "mlp.down/input/layer_01\tunderflow" in page.inner_text(".worst .beyond")
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_tokens_and_time_add_up_over_a_change_of_batch():
    rows = [
        {"step": 10, "step_seconds": 0.5, "tokens_per_second": 200},
        {"step": 14, "step_seconds": 2.0, "tokens_per_second": 150},
    ]
    spent = _spent(rows)
    assert spent["tokens"][1].tolist() == [1000, 2200] and spent["seconds"][1].tolist() == [5, 13]
