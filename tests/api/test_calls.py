"""`train` and `load` in the test's own process. All runs have one config, and share its compile."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import fp8train
from fp8train.inference.prompts import as_prompts
from fp8train.parallel import devices
from fp8train.parallel.stopping import time_limit, watched
from fp8train.tracking.trackers.console import Console
from tests.helpers import SMALL, curve, read_metrics, read_summary

SETTINGS = {"model": {"layers": 1}, "precision": "fp32", "mesh": "1x1", "steps": 6, "log.every": 1}


@pytest.fixture(scope="module")
def train(corpus):
    return lambda run: fp8train.train(*SMALL, **SETTINGS, data={"path": corpus}, run_dir=run)


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    with ThreadPoolExecutor() as thread:  # Only the main thread may set a signal's handler.
        return thread.submit(train, tmp_path_factory.mktemp("api") / "my run, 1").result()


def test_a_run_holds_what_its_folder_does(run):
    assert run.path.name == "my run, 1" and Path(run) == run.path
    assert run.summary == read_summary(run.path) and run.summary["status"] == "finished"
    assert run.metrics == read_metrics(run.path) and len(run.metrics) == 6


def test_an_interrupt_saves_and_raises_even_in_the_last_step(run, train, tmp_path, monkeypatch):
    def interrupt(self, record):
        if record.step in (2, 6):
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Console, "log", interrupt)
    for ending in (("stopped", 3), ("finished", 6)):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path)
        summary = read_summary(tmp_path)
        assert (summary["status"], summary["step"]) == ending
        assert (tmp_path / f"checkpoints/{ending[1]}").is_dir()
    assert curve(tmp_path) == curve(run.path)


def test_a_time_limit_raises_and_does_not_exit(monkeypatch):
    told = threading.Event()
    monkeypatch.setattr("fp8train.parallel.stopping.warn", lambda message: told.set())
    with pytest.raises(fp8train.Failure, match="waiting took over"), time_limit("waiting", 0, "Go"):
        assert told.wait(60)


def test_a_failure_in_the_callers_own_thread_is_not_the_runs(monkeypatch):
    monkeypatch.setattr(threading, "excepthook", hook := (heard := []).append)
    with watched():
        (thread := threading.Thread(target=os.stat, args=["/no/such/file"])).start()
        thread.join()
    assert len(heard) == 1 and threading.excepthook is hook


@pytest.mark.slow
def test_a_model_gives_what_the_commands_print(run, cli, corpus):
    model, flags = fp8train.load(run, step="best"), [run.path, "--step=best", "--json"]
    asked = cli("generate", *flags, "--prompt=the", "--prompt=of a", "--max-tokens=4").out
    texts = [x["text"] for x in json.loads(asked)["completions"]]
    assert model.generate(["the", "of a"], max_tokens=4) == texts
    assert model.evaluate(corpus) == json.loads(cli("eval", *flags, "--data", corpus).out)
    written = model.export(Path("out"), dtype="bf16")
    assert written == json.loads(cli("export", *flags, "--out=out", "--dtype=bfloat16").out)


@pytest.mark.slow
def test_a_model_keeps_its_weights_and_compiles(run, corpus, tmp_path):
    model = fp8train.load(shutil.copytree(run.path, tmp_path / "run"))
    first = model.generate(["the", "of a"], max_tokens=4), model.evaluate(corpus)
    shutil.rmtree(tmp_path / "run")
    events = []

    def listen(event, seconds, **details):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        texts = model.generate(["of a", "the"], max_tokens=4)[::-1]
        assert not events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert (texts, model.evaluate(corpus)) == first


def test_a_prompt_is_a_text_or_messages_or_a_row_or_a_file(tmp_path):
    (file := tmp_path / "prompts.txt").write_text("Sky?\n")
    forms = ["Sky?", [{"role": "user", "content": "Sky?"}], {"Prompt": "Sky?"}, file]
    pieces = [*as_prompts(forms, "Be brief."), *as_prompts("Sky?", "Be brief.")]
    found = [[message[:2] for message in piece.messages] for piece in pieces]
    assert found == [[("system", "Be brief."), ("user", "Sky?")]] * 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate([]), "there is no prompt"),
        (lambda model: model.generate(["a", 3]), "prompt 2"),
        (lambda model: model.generate("a", max_tokens=0), "max-tokens"),
        (lambda model: model.generate("a", cache="int4"), "bf16, fp8"),
        (lambda model: model.evaluate(["a text"]), "Give a path"),
        (lambda model: model.export("out", dtype="int4"), "bfloat16"),
    ],
)
def test_a_model_refuses_wrong_input(run, call, message):
    with pytest.raises(fp8train.UsageError, match=message):
        call(fp8train.load(run))


def test_load_refuses_a_wrong_precision(run):
    with pytest.raises(fp8train.UsageError, match="Did you mean bf16"):
        fp8train.load(run, precision="bf61")


def test_a_mesh_does_not_restart_the_callers_jax(monkeypatch):
    monkeypatch.setattr(devices, "_backend", devices._Backend())  # as if before any call
    mine = jax.numpy.ones(3)
    with pytest.raises(fp8train.UsageError, match='"jax_num_cpu_devices", 16'):
        fp8train.train(*SMALL, mesh="8x2", steps=1)
    assert mine.device in jax.devices()


@pytest.mark.slow
def test_plan_and_verify_return_what_the_commands_print(cli, cuda_extra, step_alone):
    small = [*SMALL, "model.layers=1", "mesh=1x1", "kernels=xla", "precision=bf16"]
    held = [*small, "rules=dp", "accumulate=1", "model.remat=full"]
    assert fp8train.plan(*held, price=2.5) == json.loads(
        cli("plan", *held, "price=2.5", "--json").out
    )
    assert fp8train.verify(*small) == json.loads(cli("verify", *small, "--json").out)
