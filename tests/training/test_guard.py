"""The guard, in whole runs."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from benchmarks.outlier import plant
from fp8train.runs.checkpoint.store import list_checkpoints
from fp8train.training.guard import watch
from fp8train.training.guard.control import Control
from fp8train.training.guard.policy import Guard
from tests.helpers import SMALL, curve, read_metrics, read_summary, run_command, scalars

pytestmark = pytest.mark.usefixtures("shared_programs")
TENSOR = "mlp.down/weight/layer_01"
RULE = {"layers": [1], "sites": "mlp.down", "precision": "bf16"}


def journal(run):
    return [json.loads(line) for line in Path(run, "guard.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def healthy(corpus):
    length = ["steps=40", "log.every=1", "checkpoint.every=20", "optimizer.lr=0.01"]
    return ["train", *SMALL, *length, f"data.path={corpus}", "mesh=1x1"]


@pytest.fixture(scope="module")
def planted(healthy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted") / "run"
    plant(folder, healthy[1:], layer=1)
    return [*healthy, f"init_from={folder}"]


@pytest.fixture(scope="module")
def recovered(planted, tmp_path_factory):
    run = tmp_path_factory.mktemp("recovered") / "run"
    outcome = run_command(*planted, "guard.action=recover", f"run_dir={run}")
    assert outcome.code == 0, outcome.err
    return run, outcome


@pytest.mark.slow
def test_recovery_names_the_tensor_and_widens_its_site_alone(recovered):
    run, outcome = recovered
    (entry,) = journal(run)
    assert (entry["action"], entry["since"], entry["rules"]) == ("recovered", 1, [RULE])
    assert [(s["tensor"], s["cause"]) for s in entry["suspects"]] == [(TENSOR, "underflow")]
    assert TENSOR in outcome.err
    assert "21 of 24 projection matmuls in FP8" in outcome.out
    assert [row["step"] for row in read_metrics(run)] == list(range(1, 41))
    logged = {tag for tag, events in scalars(run).items() if events}
    assert f"underflow/{TENSOR}" not in logged
    assert "underflow/mlp.down/weight/layer_00" in logged


@pytest.mark.slow
def test_the_advice_of_a_stop_gives_the_run_that_recovery_gives(cli, planted, recovered):
    outcome = cli(*planted, "guard.action=stop", "run_dir=stopped")
    assert (outcome.code, read_summary("stopped")["status"]) == (3, "diverged")
    override = shlex.split(outcome.err.rpartition("pass ")[2].rpartition(", or")[0])
    assert cli(*planted, *override, "run_dir=advised").code == 0
    assert curve("advised") == curve(recovered[0])
    assert not Path("advised/guard.jsonl").exists()


@pytest.mark.slow
def test_the_rules_survive_a_resume(cli, planted, recovered, tmp_path):
    run = shutil.copytree(recovered[0], tmp_path / "run")
    (run / "summary.json").unlink()
    shutil.rmtree(run / "checkpoints/40")
    assert "resumed at step 20" in cli(*planted, f"run_dir={run}").out
    assert curve(run) == curve(recovered[0])
    assert yaml.safe_load((run / "config.yaml").read_text())["precision"]["per_layer"] == [RULE]
    other = cli(*planted, f"run_dir={run}", "model.layers=1")
    assert (other.code, "another model" in other.err) == (2, True)


@pytest.mark.slow
def test_a_warning_comes_once_and_changes_nothing(cli, planted):
    outcome = cli(*planted, "guard.action=warn", "run_dir=warned")
    assert (outcome.code, outcome.err.count(TENSOR)) == (0, 1)
    assert TENSOR not in cli(*planted, "run_dir=off", "guard.action=off").err
    assert curve("warned") == curve("off")


@pytest.mark.slow
def test_under_lora_recovery_reads_that_site_of_the_base_again_wide(cli, planted):
    outcome = cli(*planted, "lora.rank=2", "guard.action=recover", "run_dir=run")
    (entry,) = journal("run")
    assert (outcome.code, entry["rules"], entry["suspects"][0]["tensor"]) == (0, [RULE], TENSOR)
    assert outcome.out.index("projections in FP8") < outcome.out.index("mlp.down in bfloat16")


@pytest.mark.slow
def test_under_lora_the_control_replays_over_a_wide_base(cli, healthy):
    outcome = cli(*healthy, "lora.rank=2", "optimizer.lr=1e30", "guard.action=stop", "run_dir=run")
    assert outcome.code == 3 and "bfloat16 fails too" in outcome.err


@pytest.mark.slow
def test_retries_are_bounded(cli, planted):
    outcome = cli(*planted, "guard.action=recover", "guard.retries=0", "run_dir=run")
    assert (outcome.code, "used up guard.retries=0" in outcome.err) == (3, True)


@pytest.mark.slow
@pytest.mark.parametrize("action", ["recover", "warn"])
def test_a_rate_that_bf16_cannot_bear_blames_no_tensor(cli, healthy, action):
    outcome = cli(*healthy, f"guard.action={action}", "optimizer.lr=10", "run_dir=run")
    assert outcome.code == (0 if action == "warn" else 3)
    assert "FP8 is not the cause" in outcome.err
    assert "layer_" not in outcome.err
    assert {(entry["fp8"], len(entry["suspects"])) for entry in journal("run")} == {(False, 0)}


@pytest.mark.slow
def test_late_trouble_goes_back_to_a_checkpoint_that_pruning_spared(cli, healthy, monkeypatch):
    """The statistics and the losses are falsified from step 14, for as long as all is in FP8."""
    see_tensors, see_loss = watch.Watch.see_tensors, watch.Watch.see_loss
    kept = []

    def overflowing(self, step, health):
        health = health.copy()
        if step >= 14 and not Path("run/guard.jsonl").exists():
            health[0, 0] = 0.5
            kept[:] = list_checkpoints(Path("run"))
        see_tensors(self, step, health)

    def spiking(self, step, loss, skipped):
        ours = self._tensors and step >= 16 and not Path("run/guard.jsonl").exists()
        see_loss(self, step, loss + 9 * bool(ours), skipped)

    monkeypatch.setattr(watch.Watch, "see_tensors", overflowing)
    monkeypatch.setattr(watch.Watch, "see_loss", spiking)
    saving = ["checkpoint.every=4", "checkpoint.keep=1", "guard.action=recover"]
    outcome = cli(*healthy, *saving, "run_dir=run")
    (entry,) = journal("run")
    assert (outcome.code, entry["since"], entry["checkpoint"]) == (0, 14, 12)
    assert "FP8 is the cause: replayed from step 12, bfloat16 does not fail" in entry["message"]
    assert "resumed at step 12" in outcome.out
    assert kept[0] == 12
    assert list(list_checkpoints(Path("run"))) == [40]
    assert [row["step"] for row in read_metrics("run")] == list(range(1, 41))


@pytest.mark.slow
def test_by_default_it_recovers_from_the_weights_that_it_began_with(
    cli, planted, recovered, monkeypatch
):
    shutil.copytree(planted[-1].partition("=")[2], "parent")
    meet = Guard.meet
    monkeypatch.setattr(Guard, "meet", lambda *given: shutil.rmtree("parent") or meet(*given))
    outcome = cli(*planted, "init_from=parent", "run_dir=run")
    assert outcome.code == 0, outcome.err
    assert curve("run") == curve(recovered[0]) and 0 not in list_checkpoints(Path("run"))


@pytest.mark.slow
def test_with_no_retry_left_it_widens_everything(cli, planted):
    outcome = cli(*planted, "guard.retries=0", "precision.fp8_head=true", "run_dir=run")
    assert outcome.code == 0 and [x["rules"] for x in journal("run")] == [[{"precision": "bf16"}]]
    assert read_summary("run")["devices"]["fp8"] is None


@pytest.mark.slow
@pytest.mark.parametrize("room_beside", [True, False])
def test_where_fp8_is_not_the_cause_it_warns_and_goes_on(cli, healthy, monkeypatch, room_beside):
    survives = Control.survives

    def cramped(self, *given, beside):
        return None if beside and not room_beside else survives(self, *given, beside=beside)

    monkeypatch.setattr(Control, "survives", cramped)
    outcome = cli(*healthy, "optimizer.lr=10", "run_dir=run")
    assert outcome.code == 0 and "FP8 is not the cause" in outcome.err
    assert {entry["action"] for entry in journal("run")} == {"warned"}
    assert cli(*healthy, "optimizer.lr=10", "guard.action=off", "run_dir=off").code == 0
    assert curve("run") == curve("off")
