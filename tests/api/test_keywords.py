"""Python values reach the config unchanged, and wrong input is refused before any work."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fp8train
from fp8train.config.keywords import as_overrides
from fp8train.runs.settings import load_config

TEXTS = ["a b, c", "${x}", "\\${x}", "a\\", 'it\'s "q"\n\tx', "null", "True", "12", "1e3", "é=(1)"]


def test_text_arrives_as_it_is():
    sources = {f"s{n}": {"path": text} for n, text in enumerate(TEXTS)}
    config = load_config(as_overrides([], {"data": {"sources": sources}, "run_dir": TEXTS[0]}))
    assert [source.path for source in config.data.sources.values()] == TEXTS
    assert config.run_dir == TEXTS[0]


def test_keywords_say_what_the_command_line_says():
    keywords = {
        "experiment": None,
        "steps": np.int64(7),
        "mesh": {"data": 2, "model": 2},
        "run_dir": Path("my runs/a,b"),
        "precision": {"per_layer": [{"layers": (0, -1), "sites": "mlp.down", "precision": "bf16"}]},
        "optimizer": {"lr": 1e-7},
        "checkpoint.best": False,
        "eval": {"every": None},
    }
    typed = [
        *("steps=7", "mesh=2x2", "run_dir=my runs/a,b", "optimizer.lr=0.0000001"),
        "precision.per_layer=[{layers:[0,-1],sites:mlp.down,precision:bf16}]",
        "checkpoint.best=false",
    ]
    assert load_config(as_overrides(["steps=3", "eval.every=2"], keywords)) == load_config(typed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp8train.train(stpes=3), "Did you mean steps?"),
        (lambda: fp8train.train(["steps=3"]), "is no override"),
        (lambda: fp8train.train(steps=print), "cannot work"),
        (lambda: fp8train.train(run_dir="https://me:k3y@host/a"), "https://***@host/a"),
        (lambda: fp8train.plan(devices=0), "devices=0 cannot work"),
        (lambda: fp8train.verify(hlo="no/folder/a.txt"), "cannot be written"),
        (lambda: fp8train.compare(tolerance=5), "is no share"),
        (lambda: fp8train.load("./nowhere"), "nowhere"),
        (lambda: fp8train.load("./nowhere", step="last"), "is no step"),
        (lambda: fp8train.load(None), "Give a path"),
    ],
)
def test_wrong_input_raises_and_writes_nothing(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fp8train.UsageError) as refusal:
        call()
    assert message in str(refusal.value) and not list(tmp_path.iterdir())


def test_one_of_several_processes_is_sent_to_the_command(monkeypatch):
    monkeypatch.setenv("FP8TRAIN_COORDINATOR", "127.0.0.1:1")
    monkeypatch.setenv("FP8TRAIN_NUM_PROCESSES", "2")
    monkeypatch.setenv("FP8TRAIN_PROCESS_ID", "0")
    with pytest.raises(fp8train.UsageError, match="one of 2 processes"):
        fp8train.train()


def test_help_prepare_and_typos_do_not_load_jax(corpus, tmp_path):
    script = """
import sys
from fp8train.cli.main import COMMANDS, main
def code(*arguments):
    try:
        main(arguments)
    except SystemExit as end:
        return end.code
assert not any(code(name, "--help") for name in COMMANDS)
assert not code("prepare", f"data.path={sys.argv[1]}")
assert {code(name, "stpes=3") for name in ("train", "plan", "verify", "compare")} == {2}
assert code("generate", "a", "--prompt=b", "--top-k=0") == code("eval", "a", "--data=b.txt") == 2
assert "jax" not in sys.modules
"""
    command = [sys.executable, "-c", script, corpus]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
