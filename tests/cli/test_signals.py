"""Real processes, stopped and killed."""

import os
import signal
import subprocess
import sys
import time

import pytest

from fp8train.data.cache import default_cache_dir
from tests.helpers import ROOT, SMALL, curve, read_summary

STEPS = 250


@pytest.fixture(scope="module")
def start(corpus):
    environment = os.environ | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    settings = [f"steps={STEPS}", "log.every=1", "checkpoint.every=25", "checkpoint.keep=2"]
    settings += ["model.layers=1", "mesh=2x1", "precision=fp8", f"data.path={corpus}"]
    processes = []

    def launch(run):
        command = [sys.executable, ROOT / "train.py", *SMALL, *settings, f"run_dir={run}"]
        processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()


def wait_until(happened, process):
    deadline = time.monotonic() + 180
    while not happened():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.001)


def test_signals_and_kills_leave_the_losses_of_an_unbroken_run(start, tmp_path):
    unbroken, run = tmp_path / "unbroken", tmp_path / "broken"
    assert start(unbroken).wait(300) == 0
    assert any(default_cache_dir().glob("xla/jit__step-*"))  # Each restart compiles nothing.

    def logged():
        path = run / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    for number, after in ((signal.SIGTERM, 5), (signal.SIGINT, 60)):
        process = start(run)
        wait_until(lambda after=after: logged() >= after, process)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
        summary = read_summary(run)
        assert (summary["status"], summary["step"]) == ("stopped", logged())
        assert (run / f"checkpoints/{summary['step']}").is_dir()

    in_a_save = lambda: any(run.glob("checkpoints/*tmp*"))  # noqa: E731
    for moment in (in_a_save, lambda: logged() >= 160):
        process = start(run)
        wait_until(moment, process)
        process.kill()
        assert process.wait(60) == -signal.SIGKILL

    assert start(run).wait(300) == 0
    assert len(curve(run)) == STEPS
    assert curve(run) == curve(unbroken)
