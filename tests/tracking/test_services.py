"""W&B in its offline mode and MLflow on a local store, through their real clients."""

import importlib.util
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from fp8train.tracking import outbox, sender
from fp8train.tracking.mailbox import Mailbox
from fp8train.tracking.tracker import Record, RunInfo
from fp8train.tracking.trackers.jsonl import JsonLines
from fp8train.tracking.trackers.mlflow import MLflow
from fp8train.tracking.trackers.wandb import WeightsAndBiases
from tests.helpers import SMALL, read_metrics
from tests.inference.test_bad_input import refused

KEY = "k3y" * 13 + "x"
SENDER = [sys.executable, "-P", "-m", "fp8train.tracking.sender", "mlflow", "run/trackers/mlflow"]


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory, needs):
    """MLflow takes seconds to make its tables."""
    path = tmp_path_factory.mktemp("mlflow") / "store.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.chdir(path.parent)
        needs(module="mlflow").MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def command(corpus, monkeypatch, tmp_path, needs, empty_store):
    shutil.copy(empty_store, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(outbox, "PATIENCE", 300)
    needs(module="wandb")
    settings = ["mesh=1x1", "log.every=1", "checkpoint.every=2", "optimizer.schedule=constant"]
    crippled = ["model.layers=1", "precision.margin=18", "guard.patience=2"]
    return ["train", *SMALL, *settings, *crippled, f"data.path={corpus}", "run_dir=run"]


def follow(kinds, losses, resume_after=0, lr=0.01):
    """Hand the trackers a run of four steps, with no training."""
    run = Path("run").absolute()
    run.mkdir(exist_ok=True)
    (run / "summary.json").write_text('{"status": "finished"}')
    info = RunInfo(run, {"steps": 4, "optimizer": {"lr": lr}}, resume_after)
    trackers = [kind(info) for kind in (JsonLines, *kinds)]
    for tracker in trackers:
        for step, loss in enumerate(losses, resume_after + 1):
            tracker.log(Record(step, {"step": step, "loss": loss}))
        tracker.close()


def in_mlflow(folder, name="store.db"):
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{folder}/{name}")
    (run,) = client.search_runs([client.get_experiment_by_name("fp8train").experiment_id])
    return (
        run,
        {x.step: x.value for x in client.get_metric_history(run.info.run_id, "train/loss")},
        client,
    )


def in_wandb(folder):
    """Each file's run, and all records of one kind. The log is LevelDB's, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for path in sorted(folder.glob("run/trackers/wandb/wandb/offline-run-*/*.wandb")):
        data, at, whole = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                records.append(Record.FromString(whole))
                whole = b""
            at += -at % 2**15 if -at % 2**15 < 7 else 0
    return lambda kind: [getattr(x, kind) for x in records if x.HasField(kind)]


def as_dict(items):
    return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}


@pytest.mark.slow
def test_a_resume_goes_on_in_the_same_run_and_logs_each_step_once(cli, command, tmp_path):
    command += ["trackers=[wandb,mlflow]", "guard.action=warn"]
    first = cli(*command, "steps=4")
    shutil.rmtree(tmp_path / "run/checkpoints/4")  # as if killed after it had logged that step
    second = cli(*command, "steps=6")
    assert first.code == second.code == 0 and "cannot send" not in first.err + second.err
    losses = {row["step"]: row["loss"] for row in read_metrics("run")}
    event = json.loads((tmp_path / "run/guard.jsonl").read_text().splitlines()[0])
    noted = f"guard/step_{event['step']}/warned"

    run, logged, client = in_mlflow(tmp_path)
    assert logged == losses and len(client.get_metric_history(run.info.run_id, "train/lr")) == 6
    assert run.info.status == "FINISHED" and "scale/mlp.down/input/layer_00" in run.data.metrics
    assert run.data.params["steps"] == "4" and run.data.tags["resumed_with/steps"] == "6"
    assert run.data.tags[noted] == event["message"]

    records = in_wandb(tmp_path)
    assert len(records("run")) == 2 and len({x.run_id for x in records("run")}) == 1
    rows = [as_dict(x.item) for x in records("history")]
    assert [(x["_step"], x["train/loss"]) for x in rows] == list(losses.items())
    assert "scale/mlp.down/input/layer_00" in rows[0]
    assert any(as_dict(x.update).get("precision.margin") == 18 for x in records("config"))
    assert any(as_dict(x.update).get(noted) == event["message"] for x in records("summary"))
    files = (path for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


@pytest.mark.slow
def test_a_store_that_is_down_stops_nothing_and_gets_all_later(cli, command, tmp_path, monkeypatch):
    with socket.socket() as closed, monkeypatch.context() as down:
        closed.bind(("127.0.0.1", 0))  # It does not listen, so it refuses.
        down.setenv("MLFLOW_TRACKING_URI", f"http://me:{KEY}@127.0.0.1:{closed.getsockname()[1]}")
        outcome = cli(*command, "guard.action=stop", "trackers=[mlflow]", "steps=6")
    assert outcome.code == 3 and "the guard stopped the run" in outcome.err
    assert outcome.err.count("mlflow cannot send") == 1 and KEY not in outcome.err + outcome.out
    subprocess.run(SENDER, check=True, stdin=subprocess.DEVNULL)
    run, logged, _ = in_mlflow(tmp_path)
    assert logged == {row["step"]: row["loss"] for row in read_metrics("run")}
    assert run.info.status == "FAILED" and any(key.endswith("/stopped") for key in run.data.tags)


@pytest.mark.slow
def test_a_run_ends_while_its_store_has_yet_to_answer(command, tmp_path, monkeypatch, notices):
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as slow:
        slow.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        slow.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
        slow.setattr(outbox, "PATIENCE", 0)
        follow([MLflow], [4.0, 3.0, 2.0, 1.0])
        assert "mlflow is slow" in notices[0]
        silent.settimeout(300)
        with silent.accept()[0] as first:
            assert b"/mlflow/" in first.recv(1024)
    subprocess.run(SENDER, check=True, stdin=subprocess.DEVNULL)
    run, logged, _ = in_mlflow(tmp_path)
    assert logged == {row["step"]: row["loss"] for row in read_metrics("run")}
    assert len(logged) == 4 and run.info.status == "FINISHED"


@pytest.mark.slow
def test_a_rollback_leaves_one_run_with_what_holds(command, tmp_path, monkeypatch, notices):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.syspath_prepend("")
    for name in ("tokenize", "mlflow"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(9)")
    (tmp_path / "run/trackers/mlflow").mkdir(parents=True)
    (tmp_path / "store.db").rename(tmp_path / "run/trackers/mlflow/mlflow.db")
    follow([WeightsAndBiases, MLflow], [4.0, 3.0, 2.0, 1.0])
    follow([WeightsAndBiases, MLflow], [2.5, 1.5], resume_after=2, lr=0.1)
    assert not any("cannot send" in notice for notice in notices)
    losses = {1: 4.0, 2: 3.0, 3: 2.5, 4: 1.5}

    run, logged, client = in_mlflow(tmp_path / "run/trackers/mlflow", "mlflow.db")
    assert logged == losses and len(client.get_metric_history(run.info.run_id, "train/loss")) == 4
    assert not (tmp_path / "mlflow.db").exists()
    records = in_wandb(tmp_path)
    rows = [as_dict(x.item) for x in records("history")]
    assert [(x["_step"], x["train/loss"]) for x in rows[4:]] == list(losses.items())
    (abandoned,) = {x.run_id for x in records("run") if "abandoned" in x.tags}
    current = (tmp_path / "run/trackers/wandb/id").read_text()
    assert abandoned != current and {x.run_id for x in records("run")} == {abandoned, current}


@pytest.mark.slow
def test_a_sender_that_dies_is_replaced_and_a_stop_is_no_failure(command, tmp_path, notices):
    tracker = WeightsAndBiases(RunInfo(tmp_path / "run", {"steps": 9}, 0))
    tracker.log(Record(1, {"step": 1, "loss": 3.0}))
    tracker._sender.kill()
    tracker._sender.wait()
    tracker.log(Record(2, {"step": 2, "loss": 2.0}))
    (tmp_path / "run/summary.json").write_text('{"status": "stopped"}')
    tracker.close()
    assert notices == ["the sender for wandb ended with code -9. Starting it again."]
    records = in_wandb(tmp_path)
    assert [as_dict(x.item)["train/loss"] for x in records("history")] == [3.0, 2.0]
    assert records("preempting")


def test_a_message_counts_as_sent_only_once_it_is_delivered(tmp_path, monkeypatch):
    client = mock.Mock(immediate=False, **{"close.side_effect": [OSError, None, None]})
    monkeypatch.setattr(WeightsAndBiases, "client", lambda box: client)
    box, ended = Mailbox(tmp_path / "trackers/wandb"), mock.Mock()
    monkeypatch.setattr(sender.signal, "alarm", lambda seconds: None)
    box.open("run", {})
    (box.folder / "1.message").write_text('{"step": 1, "scalars": {}, "seconds": 0}')
    assert [sender.send("wandb", box.folder, ended) for _ in range(3)] == [False, True, True]
    assert client.log.call_count == 2


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_package_names_the_extra(cli, monkeypatch, name):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == name else find(n, *a)
    )
    refused(cli("train", f"trackers=[{name}]"), f"'.[{name}]'")


@pytest.mark.parametrize("setting", ["data.path", "run_dir", "model.pretrained"])
def test_a_url_that_is_refused_is_shown_without_its_key(cli, setting):
    outcome = cli("train", f"{setting}=https://me:{KEY}@127.0.0.1/a.jsonl?signature={KEY}")
    refused(outcome, "***@127.0.0.1/a.jsonl?***")
    assert KEY not in outcome.err + outcome.out


@pytest.mark.parametrize("kind", ["MemoryError", "OSError", "KeyError"])
def test_a_librarys_error_is_shown_without_its_key(kind):
    program = f"""
import sys
from fp8train.cli.reporting import guarded
def command():
    raise {kind}(sys.argv[1])
sys.exit(guarded(command))
"""
    url = f"https://me:{KEY}@127.0.0.1/a?signature={KEY}"
    done = subprocess.run([sys.executable, "-c", program, url], capture_output=True, text=True)
    assert done.returncode == 1 and ("Traceback" in done.stderr) == (kind == "KeyError")
    assert "***@127.0.0.1/a?***" in done.stderr and KEY not in done.stderr
