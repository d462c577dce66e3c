"""Whole runs, through the command line."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from fp8train.parallel.devices import local_mesh
from fp8train.runs.checkpoint import manifest
from fp8train.runs.checkpoint.items import Survey, stored_shapes, stored_slots
from fp8train.runs.checkpoint.restore import load
from fp8train.runs.folder import claim
from fp8train.runs.settings import load_config
from fp8train.training.build import build_program
from tests.helpers import (
    ROOT,
    SMALL,
    curve,
    prose,
    read_metrics,
    read_summary,
    run_command,
    scalars,
    snapshot,
)

LENGTH = ["steps=12", "log.every=1", "eval.every=6", "checkpoint.every=4", "optimizer.lr=0.01"]


@pytest.fixture(scope="module")
def command(corpus):
    return ["train", *SMALL, *LENGTH, f"data.path={corpus}", "mesh=1x1"]


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "café (a=1, b)"
    outcome = run_command(*command, f"run_dir={run}")
    assert outcome.code == 0, outcome.err
    return run, outcome


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


@pytest.fixture
def killed(copy):
    """The run as a kill would leave it, during its last save."""
    (copy / "summary.json").unlink()
    (copy / "checkpoints/12").rename(copy / "checkpoints/12.orbax-checkpoint-tmp")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "lo')
    return copy


def test_the_first_lines_say_what_runs(finished):
    out = finished[1].out
    for fact in (
        "1 x cpu",
        "1x1",
        "43,168 parameters",
        "24 of 24",
        "emulated",
        "epochs",
    ):
        assert fact in out.partition("compiling")[0]
    assert "step 12/12  loss" in out
    assert "\x1b" not in out


def test_the_run_folder(finished):
    run = finished[0]
    rows, summary = read_metrics(run), read_summary(run)
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert [row["step"] for row in rows if "val_loss" in row] == [6, 12]
    assert rows[-1]["val_loss"] < rows[0]["loss"] - 1
    want = {"format_version": 1, "status": "finished", "step": 12, "tokens": 12 * 8 * 16}
    want |= {"step_compilations": 1, "val_loss": rows[-1]["val_loss"], "parameters": 43_168}
    assert want.items() <= summary.items()
    assert summary["median_step_seconds"] == np.median([row["step_seconds"] for row in rows])
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["12", "4", "8"]
    assert yaml.safe_load((run / "config.yaml").read_text())["optimizer"]["min_lr"] == 0.001


def test_tensorboard_has_every_quantized_tensor(finished):
    tags = scalars(finished[0])
    assert [e.value for e in tags["train/loss"]] == [
        row["loss"] for row in read_metrics(finished[0])
    ]
    assert [event.step for event in tags["eval/loss"]] == [6, 12]
    for statistic in ("scale", "amax", "overflow", "underflow"):
        assert sum(tag.startswith(f"{statistic}/") for tag in tags) == 2 * 4 * 3
    by_layer = [tags[f"underflow/mlp.down/input/layer_0{n}"][-1].value for n in (0, 1)]
    band = "over_layers/underflow/mlp.down/input"
    assert tags[f"{band}/max"][-1].value == max(by_layer) > 0
    assert tags[f"{band}/worst_layer"][-1].value == np.argmax(by_layer)
    amax, scale = (tags[f"{s}/mlp.down/weight/layer_01"] for s in ("amax", "scale"))
    assert scale[-1].value == np.float32(448) / np.float32(max(event.value for event in amax))


def test_a_resume_repeats_the_unbroken_run_bit_for_bit(cli, command, finished, killed):
    outcome = cli(*command, f"run_dir={killed}", "profile=true")
    assert "resumed at step 8" in outcome.out
    (trace,) = killed.glob("tensorboard/plugins/profile/*/perfetto_trace.json.gz")
    assert b"jit(_step)" in gzip.decompress(trace.read_bytes())
    assert curve(killed) == curve(finished[0])
    assert sorted(path.name for path in (killed / "checkpoints").iterdir()) == ["12", "4", "8"]
    last = [manifest.read_manifest(run / "checkpoints/12").arrays for run in (killed, finished[0])]
    assert last[0] == last[1]
    assert [event.step for event in scalars(killed)["train/loss"]] == list(range(1, 13))


def test_a_resume_on_another_mesh_in_another_recipe_sees_the_same_batches(
    cli, command, finished, killed
):
    mesh = "mesh={replica:2,data:2,model:2}"
    assert cli(*command, f"run_dir={killed}", mesh, "precision=bf16").code == 0
    ours, theirs = ([row["loss"] for row in read_metrics(run)] for run in (killed, finished[0]))
    np.testing.assert_allclose(ours, theirs, atol=0.01)
    positions = [manifest.read_progress(run / "checkpoints/12") for run in (killed, finished[0])]
    assert positions[0] == positions[1]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("model.width=48", "model.width: 32 -> 48"),
        ("seed=1", "seed: 0 -> 1"),
        ("data.path=other.txt", "data.sources.data.content"),
        ("steps=5", "already at step 12"),
    ],
)
def test_another_model_or_data_set_is_refused(cli, command, copy, change, shown):
    (copy.parent / "other.txt").write_text(prose(20_000).upper())
    before = snapshot(copy)
    outcome = cli(*command, f"run_dir={copy}", change)
    assert (outcome.code, shown in outcome.err) == (2, True)
    assert snapshot(copy) == before


def test_a_run_in_use_or_a_strangers_folder_is_refused(cli, command, copy, tmp_path):
    with claim(str(copy)):
        assert "another run is using" in cli(*command, f"run_dir={copy}").err
    (tmp_path / "config.yaml").write_text("mine: true")
    assert cli(*command, "run_dir=.").code == 2
    assert (tmp_path / "config.yaml").read_text() == "mine: true"


def test_logs_with_no_checkpoint_are_overwritten_only_by_the_same_unfinished_run(
    cli, command, copy
):
    shutil.rmtree(copy / "checkpoints")
    assert "checkpoints are gone" in cli(*command, f"run_dir={copy}").err
    (copy / "summary.json").unlink()
    before = snapshot(copy)
    assert "model.layers: 2 -> 1" in cli(*command, f"run_dir={copy}", "model.layers=1").err
    assert snapshot(copy) == before


def flip_a_bit(checkpoint):
    largest = max(snapshot(checkpoint / "weights"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


def cut_the_files(checkpoint):
    for path, content in snapshot(checkpoint / "optimizer").items():
        path.write_bytes(content[: len(content) // 2])


def edit_the_position(checkpoint):
    path = checkpoint / "position/data.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"rows": {"data": 1}}))


def test_damaged_checkpoints_are_set_aside(cli, tiny, original, done):
    shutil.copytree(done / "checkpoints/6", done / "checkpoints/8")
    for step, damage in {4: flip_a_bit, 6: cut_the_files, 8: edit_the_position}.items():
        damage(done / f"checkpoints/{step}")
    outcome = cli(*tiny, "steps=6", f"run_dir={done}")
    for step in (4, 6, 8):
        assert f"checkpoint {step} is damaged" in outcome.err
        assert (done / f"checkpoints/{step}.damaged-1").is_dir()
    assert "resumed at step 2" in outcome.out and curve(done) == curve(original)


def test_with_no_whole_checkpoint_the_run_does_not_start_over(cli, command, killed):
    for step in (4, 8):
        edit_the_position(killed / f"checkpoints/{step}")
    before = snapshot(killed)
    assert cli(*command, f"run_dir={killed}").code == 1
    assert snapshot(killed) == before


def test_a_newer_format_is_refused_by_version(cli, command, copy):
    newer = manifest.seal(manifest.Manifest({}, {}, {}, format_version=3))
    (copy / "checkpoints/12/manifest/data.json").write_text(json.dumps(newer))
    outcome = cli(*command, f"run_dir={copy}")
    assert outcome.code == 2
    assert "format version 3, and this fp8train reads up to version 2" in outcome.err


@pytest.mark.slow
def test_init_from_goes_from_fp8_to_bf16_and_back(cli, command, finished):
    assert cli(*command, "precision=bf16", f"init_from={finished[0]}@8", "run_dir=wide").code == 0
    assert (
        cli(
            *command,
            "init_from=wide",
            "run_dir=narrow",
            "checkpoint.keep=1",
            "checkpoint.keep_every=8",
        ).code
        == 0
    )
    source, wide, narrow = map(read_metrics, (finished[0], "wide", "narrow"))
    assert wide[0]["loss"] == pytest.approx(source[8]["loss"], abs=0.15)
    assert narrow[0]["loss"] == pytest.approx(wide[-1]["val_loss"], abs=0.15)
    assert narrow[-1]["val_loss"] < wide[-1]["val_loss"] < source[-1]["val_loss"]
    assert sorted(path.name for path in Path("narrow/checkpoints").iterdir()) == ["12", "8"]


def test_init_from_names_what_is_wrong(cli, command, finished):
    assert "Choose from: 4, 8, 12" in cli(*command, f"init_from={finished[0]}@5").err
    assert "model.layers: 2 -> 1" in cli(*command, f"init_from={finished[0]}", "model.layers=1").err
    assert not list(Path().glob("runs/*"))


@pytest.mark.slow
def test_lasting_non_finite_steps_exit_3_and_keep_the_checkpoints(cli, command, copy):
    kept = snapshot(copy / "checkpoints")
    outcome = cli(*command, f"run_dir={copy}", "steps=40", "optimizer.lr=1e30")
    assert outcome.code == 3
    assert "no weight changed" in outcome.err
    assert "checkpoint of step 12 is intact" in outcome.err
    assert read_summary(copy)["status"] == "diverged"
    assert read_metrics(copy)[-1]["skipped_steps"] == read_summary(copy)["skipped_steps"] == 10
    assert snapshot(copy / "checkpoints") == kept | {copy / "checkpoints/12/KEEP": b""}


def test_a_run_folder_of_format_1_still_resumes(cli, tmp_path):
    """Never regenerate this fixture: it stands for the folders that users hold."""
    shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path, dirs_exist_ok=True)
    overrides = Path("overrides.txt").read_text().split()

    # Every array, scales included, goes into the state and comes out with its old checksum.
    config = load_config(overrides).resolved(steps=8, tokenizer_size=256)
    program = build_program(config, local_mesh((1, 1)))
    saved = manifest.read_manifest(tmp_path / "run/checkpoints/4")
    state, _ = load(tmp_path / "run/checkpoints/4", program)
    shapes = stored_shapes(program)
    assert Survey(program.layout)(stored_slots(program, state), shapes)[0] == saved.arrays

    # The run goes on in float32: in FP8, a last bit that differs between compilers grows fast.
    wide = [override for override in overrides if not override.startswith("precision")]
    assert cli("train", *wide, "precision=fp32").code == 0
    want = json.loads(Path("later_losses.json").read_text())
    np.testing.assert_allclose([row["loss"] for row in read_metrics("run")[4:]], want, atol=1e-4)
