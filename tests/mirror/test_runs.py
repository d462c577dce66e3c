"""Whole runs with a mirror on a real S3 server. A fresh machine has no folder and no cache."""

import json
import shutil
import signal
import threading
from pathlib import Path

import pytest

import fp8train
from benchmarks import processes
from benchmarks.outlier import plant
from benchmarks.s3_server import KEY, SECRET
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.mirror.index import read_index
from fp8train.stores.store import Store
from fp8train.stores.urls import cached_at
from fp8train.training.recorder import Recorder
from tests.helpers import SMALL, curve, read_summary, run_command, snapshot
from tests.mirror.folders import files_of, steps_in, strays, until
from tests.objectives.made import PAIRS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shared_programs")]
TINY = ["model.layers=1", "model.width=16", "batch_size=4", "seq_len=16", "mesh=1x1", "log.every=1"]


@pytest.fixture(scope="module")
def tiny(corpus):
    settings = ["precision=fp32", "optimizer.schedule=constant", "optimizer.warmup_steps=0"]
    return ["train", *TINY, *settings, "checkpoint.every=2", "steps=6", f"data.path={corpus}"]


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    assert run_command(*tiny, f"run_dir={run}").code == 0
    return run


@pytest.fixture
def ok(cli):
    def run(*arguments):
        outcome = cli(*arguments)
        assert outcome.code == 0, outcome.err
        return outcome

    return run


def lose_the_machine(*folders):
    for folder in (*folders, cached_at("")):
        shutil.rmtree(folder, ignore_errors=folder not in folders)


def at_step(monkeypatch, step, action):
    starting = Recorder.starting
    monkeypatch.setattr(Recorder, "starting", lambda x, n: (n == step and action(), starting(x, n)))


def stop_at(monkeypatch, step):
    once = [signal.SIGTERM]
    at_step(monkeypatch, step, lambda: once and signal.raise_signal(once.pop()))


def test_the_same_command_goes_on_from_the_mirror(cli, ok, tiny, s3, unbroken, monkeypatch):
    command = [*tiny, f"checkpoint.mirror={s3}"]
    stop_at(monkeypatch, 3)
    assert cli(*command).code == 143
    lose_the_machine("runs")
    outcome = ok(*command)
    assert "resumed at step 3" in outcome.out
    (run,) = Path("runs").iterdir()
    assert curve(run) == curve(unbroken) and steps_in(s3) == steps_in(run) and not strays(s3)
    assert read_manifest(run / "checkpoints/6") == read_manifest(unbroken / "checkpoints/6")
    written = b"".join(snapshot(run).values()) + str(outcome).encode()
    assert KEY.encode() not in written and SECRET.encode() not in written

    lose_the_machine("runs")
    assert fp8train.train(*command[1:]).summary["status"] == "finished" and run.is_dir()
    other = cli(*command, "seed=1", "run_dir=other")
    assert other.code == 2 and "needs a new checkpoint.mirror" in other.err


def test_a_store_that_goes_down_stops_no_step(cli, ok, tiny, s3, relay, unbroken, monkeypatch):
    command = [*tiny, f"checkpoint.mirror={s3}", "run_dir=run"]
    at_step(monkeypatch, 1, relay.cut)
    outcome = cli(*command)
    assert outcome.code == 1 and f"error: the mirror {s3} is behind" in outcome.err
    assert outcome.err.count("note:") <= 1 and curve("run") == curve(unbroken)
    relay.mend()
    said = ok(*command).out
    assert "has finished" in said and "is up to date" in said and "up to date" not in outcome.out
    assert steps_in(s3) == steps_in(unbroken)


def test_a_compact_run_goes_on_and_is_read_in_the_full_form(cli, ok, tiny, s3, monkeypatch):
    ok(*tiny, "optimizer.compact=true", "run_dir=unbroken")
    command = [*tiny, "optimizer.compact=true", f"checkpoint.mirror={s3}", "run_dir=run"]
    stop_at(monkeypatch, 3)
    assert cli(*command).code == 143
    lose_the_machine("run")
    assert "resumed at step 3" in ok(*command).out and curve("run") == curve("unbroken")
    last = read_manifest(Path("run/checkpoints/6"))
    assert last.compact and last == read_manifest(Path("unbroken/checkpoints/6"))
    for parent, branch in ((s3, "ours"), ("unbroken", "theirs")):
        ok(*tiny, f"branch_from={parent}@4", f"run_dir={branch}")
    assert curve("ours") == curve("theirs") != []


def test_every_command_reads_a_mirror(cli, ok, tiny, s3, unbroken, corpus):
    ok(*tiny, f"checkpoint.mirror={s3}", f"run_dir={shutil.copytree(unbroken, 'run')}")
    Store(f"{s3}-data").write("a.txt", text := corpus.read_bytes()[:200])
    Path("a.txt").write_bytes(text)
    asked = ["--prompt", "the", "--max-tokens", 4]
    assert ok("generate", f"{s3}@4", *asked).out == ok("generate", "run@4", *asked).out
    assert [x.parent.name for x in cached_at(s3).glob("checkpoints/*/weights")] == ["4"]
    assert not list(cached_at(s3).glob("checkpoints/*/optimizer"))
    scored = ok("eval", s3, "--step", "best", "--data", f"{s3}-data/a.txt").out
    assert scored == ok("eval", "run", "--data", "a.txt").out
    for source, out in ((s3, "ours"), ("run", "theirs")):
        ok("export", source, "--out", out)
    assert (
        files_of(Path("ours"))["model.safetensors"] == Path("theirs/model.safetensors").read_bytes()
    )
    assert json.loads(ok("report", s3, "--json").out)["runs"] == [s3]
    assert Path("report.html").exists() and list(cached_at(s3).glob("tensorboard/events*"))

    lose_the_machine()
    assert s3 in ok(*tiny, "steps=1", "objective=distill", f"objective.teacher={s3}").out
    lose_the_machine()
    ok(*tiny, f"branch_from={s3}@2", "run_dir=branch")
    assert curve("branch") == curve(unbroken)[2:]
    assert "Choose from: 2, 4, 6" in cli(*tiny, f"init_from={s3}@3").err
    own = cli(*tiny, f"branch_from={s3}", f"checkpoint.mirror={s3}", "run_dir=new")
    assert own.code == 2 and "a mirror of its own" in own.err


def test_each_job_of_a_sweep_has_its_own(ok, tiny, s3):
    ok(*tiny, f"checkpoint.mirror={s3}", "checkpoint.keep=1,2", "-m")
    assert [steps_in(f"{s3}/{n}") for n in (0, 1)] == [[6], [4, 6]]
    assert json.loads(ok("report", s3, "--json").out)["runs"] == [f"{s3}/0", f"{s3}/1"]


def test_dpo_with_adapters_finds_its_base_and_its_reference(cli, ok, tiny, s3, monkeypatch):
    parent = [*tiny, f"checkpoint.mirror={s3}-base", "run_dir=base", "checkpoint.keep=1"]
    stop_at(monkeypatch, 3)
    assert cli(*parent).code == 143
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    tuning = ["train", "objective=dpo", "lora.rank=2", "data.path=pairs.jsonl", "seq_len=48"]
    tuning += ["batch_size=2", "mesh=1x1", "precision=fp32", "steps=6", "log.every=1"]
    local = ok(*tuning, "init_from=base", "run_dir=local", f"checkpoint.mirror={s3}-local")
    assert "another machine will need their base" in local.err
    (Path("base/checkpoints/3") / "KEEP").unlink()

    tuning += [f"init_from={s3}-base", f"checkpoint.mirror={s3}", "run_dir=run"]
    stop_at(monkeypatch, 2)
    assert (stopped := cli(*tuning)).code == 143 and "need their base" not in stopped.err
    ok(*parent)
    assert steps_in(Path("base")) == [6] and steps_in(f"{s3}-base") == [3, 6]
    lose_the_machine("run", "base")
    assert "resumed at step 2" in ok(*tuning).out and curve("run") == curve("local")
    lose_the_machine("run")
    ok("export", s3, "--out", "model")


def test_a_recovery_and_its_rules_reach_the_next_machine(cli, ok, corpus, s3, monkeypatch):
    settings = [*SMALL, "steps=24", "log.every=1", "checkpoint.every=4", "optimizer.lr=0.01"]
    settings += [f"data.path={corpus}", "mesh=1x1"]
    plant(Path("parent").absolute(), settings, layer=1)
    command = ["train", *settings, "init_from=parent", "guard.action=recover"]
    ok(*command, "run_dir=unbroken")
    command += [f"checkpoint.mirror={s3}", "run_dir=run"]
    at_step(monkeypatch, 6, lambda: Path("run/guard.jsonl").exists() or until(lambda: steps_in(s3)))
    stop_at(monkeypatch, 18)
    assert cli(*command).code == 143 and read_index(Store(s3)).rollbacks == [0]
    assert steps_in(s3) == steps_in(Path("run"))
    lose_the_machine("run", "parent")
    assert "resumed at step 18" in ok(*command).out and curve("run") == curve("unbroken")


def test_two_processes_are_killed_in_an_upload_and_go_on(tiny, s3, relay, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    run, started, uploading = tmp_path / "run", [], threading.Event()
    command = [*tiny, "mesh=2x1", "steps=4", f"checkpoint.mirror={s3}", f"run_dir={run}"]

    def cut_in_step_4(piece):
        if piece.startswith(b"PUT") and b"/step-4." in piece[:200]:
            return uploading.set()
        return piece

    def train(*overrides):
        started.extend(group := processes.start([*command, *overrides], tmp_path, 2))
        return group

    try:
        assert [process.wait() for process in train("steps=2")] == [0, 0]
        relay.up = cut_in_step_4
        (group := train())[0].wait_until(uploading.is_set)
        for process in group:
            process.signal(signal.SIGKILL)
        assert all(process.wait() for process in group)
        relay.mend()
        lost = shutil.move(run, tmp_path / "lost")
        assert [process.wait() for process in train()] == [0, 0], started[-2].output
    finally:
        for process in started:
            process.signal(signal.SIGKILL)
    said = started[-2].output + started[-1].output
    assert said.count("fetching step 2") == 1 and "resumed at step 2" in said
    assert read_manifest(run / "checkpoints/4") == read_manifest(lost / "checkpoints/4")
    assert read_summary(run)["status"] == "finished" and steps_in(s3) == [2, 4] and not strays(s3)
