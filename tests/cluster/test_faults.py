"""Whole runs on real processes, and what clusters do to them."""

import json
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.outlier import plant
from benchmarks.processes import logged_steps
from fp8train.cli.main import main
from fp8train.data.corpus import Corpus
from fp8train.parallel.cluster.group import current_group
from fp8train.runs.checkpoint.manifest import read_manifest
from fp8train.runs.checkpoint.store import list_checkpoints
from fp8train.runs.checkpoint.writer import CheckpointWriter
from tests.helpers import SMALL, curve, read_metrics, read_summary, scalars
from tests.pretrained import write_model

pytestmark = pytest.mark.slow

STEPS = 80


@pytest.fixture(scope="module")
def command(corpus):
    often = [f"steps={STEPS}", "log.every=1", "eval.every=1000", "checkpoint.every=10"]
    return ["train", *SMALL, "model.layers=1", "precision=fp32", *often, f"data.path={corpus}"]


def finish(processes):
    for process in processes:
        assert process.wait() == 0, process.output
    return processes[0].output


def reach(processes, run, step):
    processes[0].wait_until(lambda: logged_steps(run) >= step)
    return processes


def losses(run):
    return [row["loss"] for row in read_metrics(run)]


def weights(run):
    return read_manifest(run / f"checkpoints/{STEPS}").arrays


@pytest.fixture(scope="module")
def unbroken(start, command, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    finish(start([*command, f"run_dir={run}"]))
    return run


def test_two_processes_survive_a_signal_a_kill_a_failed_save_and_damage(
    start, command, unbroken, tmp_path
):
    run = tmp_path / "run"
    command = [*command, "mesh=2x1", f"run_dir={run}", f"data.cache_dir={tmp_path / 'cache'}"]

    processes = reach(start(command, 2), run, 3)
    processes[1].signal(signal.SIGTERM)
    assert [process.wait() for process in processes] == [143, 143]
    stopped = read_summary(run)
    assert (stopped["status"], stopped["step"]) == ("stopped", logged_steps(run))
    assert stopped["devices"]["processes"] == 2 and stopped["step"] in list_checkpoints(run)

    first, second = start([*command, "timeout.peer=12"], 2)
    first.wait_until(lambda: max(list_checkpoints(run)) >= stopped["step"] + 1)
    second.signal(signal.SIGKILL)
    assert first.wait(60) == 1 and "lost contact with a peer, process 1" in first.output
    assert f"resumed at step {stopped['step']}" in first.output

    # With no list of files, as for a large file, only process 1 meets this, and only in reading.
    *kept, (newest, path) = list_checkpoints(run).items()
    shards = [list(path.glob(f"weights/ocdbt.process_{index}/d/*")) for index in (0, 1)]
    sizes = [sum(file.stat().st_size for file in files) for files in shards]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.2)
    (path / "files.json").unlink()
    for file in shards[1]:
        file.unlink()
    first, second = start(command, 2)
    first.wait_until(lambda: "compiling" in first.output)
    # And only process 1 has no room for its next shards, which it finds out in the background.
    resource.prlimit(second.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    for process in (first, second):
        assert process.wait() == 1 and "File too large. Earlier checkpoints" in process.output
    assert f"checkpoint {newest} is damaged" in first.output
    assert f"resumed at step {kept[-1][0]}" in first.output
    assert list_checkpoints(run) == dict(kept)

    finish(start([*command, "mesh=1x1"]))
    np.testing.assert_allclose(losses(run), losses(unbroken), atol=1e-3, rtol=0)
    assert [event.step for event in scalars(run)["train/loss"]] == list(range(1, STEPS + 1))


def main_noting_scales(arguments):
    """At each save, every process writes down the scales as its own devices hold them."""
    save = CheckpointWriter.save

    def noting(writer, state, *rest, **how):
        held = {n: x.addressable_shards[0].data.tolist() for n, x in state.scales.items()}
        with (writer._run.parent / f"scales-{current_group().index}").open("a") as file:
            print(json.dumps(held), file=file)
        save(writer, state, *rest, **how)

    CheckpointWriter.save = noting
    main(arguments)


def test_two_processes_hold_the_same_scales_and_recover_together(start, command, tmp_path):
    run, source = tmp_path / "run", tmp_path / "planted"
    plant(source, command[1:], layer=0)
    settings = ["precision=fp8", "mesh=2x1", "steps=16", "checkpoint.every=4"]
    settings += ["guard.action=recover", "diagnostics.every=16", "eval.prompt=the"]
    arguments = [*command, *settings, "eval.sample_tokens=2", f"init_from={source}"]
    output = finish(start([*arguments, f"run_dir={run}"], 2, target=main_noting_scales))

    first, second = ((tmp_path / f"scales-{n}").read_text().splitlines() for n in (0, 1))
    assert first == second and len(set(first)) == len(first) > 5
    (entry,) = map(json.loads, (run / "guard.jsonl").read_text().splitlines())
    assert (entry["action"], entry["checkpoint"]) == ("recovered", 0)
    assert "9 of 12 projection matmuls in FP8" in output
    assert [row["step"] for row in read_metrics(run)] == list(range(1, 17))
    assert json.loads((run / "samples.jsonl").read_text())["step"] == 16
    assert any(tag.startswith("error/") for tag in scalars(run))


def test_two_processes_fine_tune_a_pretrained_model_as_one_does(start, corpus, tmp_path):
    model = write_model(tmp_path / "model", num_hidden_layers=1)
    command = ["train", f"model.pretrained={model}", f"data.path={corpus}", "data.pack=true"]
    command += ["precision=fp32", "batch_size=4", "seq_len=16", "steps=2", "accumulate=2"]
    both = start([*command, f"run_dir={tmp_path / 'two'}", "mesh=2x2"], 2)
    finish([*start([*command, f"run_dir={tmp_path / 'one'}"]), *both])
    one, two = (np.array(curve(tmp_path / name), float) for name in ("one", "two"))
    np.testing.assert_allclose(two, one, rtol=1e-3)


def main_hanging(arguments):
    """As when the file system under the token cache stops answering."""
    batch = Corpus.batch

    def stuck_reading(corpus, position, *rest):
        time.sleep(600 * (position["data"] >= 8 * 25))
        return batch(corpus, position, *rest)

    Corpus.batch = stuck_reading
    main(arguments)


def main_never_compiling(arguments):
    jax.stages.Lowered.compile = lambda *_: time.sleep(600)
    main(arguments)


def test_a_compile_that_hangs_ends_the_run(start, command, tmp_path):
    command = [*command, f"run_dir={tmp_path / 'run'}", "timeout.compile=1"]
    (hung,) = start(command, target=main_never_compiling)
    assert hung.wait(120) == 1
    assert "compiling took over 1 seconds" in hung.output and "timeout.compile" in hung.output


def test_a_hang_a_second_run_and_two_kills_change_no_bit(start, command, unbroken, tmp_path):
    run = tmp_path / "run"
    command = [*command, f"run_dir={run}"]

    (hung,) = reach(start([*command, "timeout.step=3"], target=main_hanging), run, 1)
    hung.signal(signal.SIGSTOP)
    awake = time.monotonic() + 3.5
    for second in [*start(command), *start([*command, "timeout.peer=6"], 2)]:
        assert second.wait() == 2 and "another run is using" in second.output
    time.sleep(max(awake - time.monotonic(), 0))
    hung.signal(signal.SIGCONT)  # It slept for longer than timeout.step, which is no hang.
    assert hung.wait(120) == 1
    assert "step 26 hung for 3 seconds" in hung.output and "in stuck_reading" in hung.output

    def saving():
        return any(run.glob("checkpoints/[3-7]0.tmp*"))

    def pruning():
        steps = list_checkpoints(run)
        return max(steps) >= 50 and (len(steps) > 3 or any(run.glob("checkpoints/*.trash")))

    for moment in (saving, lambda: pruning() or logged_steps(run) > 65):
        (process,) = start(command)
        process.wait_until(lambda process=process: "compiling" in process.output)
        process.wait_until(moment, every=0.001)
        process.signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    finish(start(command))
    assert curve(run) == curve(unbroken) and weights(run) == weights(unbroken)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["60", "70", "80"]


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 4 MiB that only this test sees, and that goes when its holder does."""
    script = 'mount -t tmpfs -o size=4m disk "$0" && echo mounted && read -r _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs user namespaces")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def test_a_full_disk_stops_the_run_and_loses_nothing(start, command, unbroken, small_disk):
    run, filler = small_disk / "run", small_disk / "filler"
    command = [*command, f"run_dir={run}"]

    def fill(process, leave):
        process.signal(signal.SIGSTOP)
        time.sleep(0.1)
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - leave))
        process.signal(signal.SIGCONT)
        assert process.wait(120) == 1 and "No space left on device" in process.output
        assert "Traceback" not in process.output
        filler.unlink()

    (process,) = start(command)
    process.wait_until(lambda: list_checkpoints(run))
    fill(process, leave=100_000)  # Room for the logs, so that a background save meets the end.
    assert "Earlier checkpoints are whole" in process.output

    (process,) = reach(start([*command, "checkpoint.every=1000"]), run, logged_steps(run) + 1)
    fill(process, leave=0)

    assert "damaged" not in finish(start(command))
    assert curve(run) == curve(unbroken) and weights(run) == weights(unbroken)


def main_killed_at_its_second_save(arguments):
    save = CheckpointWriter.save

    def killed(writer, *_, **__):
        while not list_checkpoints(writer._run):  # The first is written in the background.
            time.sleep(0.05)
        current_group().meet()
        signal.raise_signal(signal.SIGKILL)

    def first(*given, **how):
        CheckpointWriter.save = killed
        save(*given, **how)

    CheckpointWriter.save = first
    main(arguments)


def test_adapters_with_an_offloaded_state_resume_exactly_after_a_kill(start, command, tmp_path):
    """The resumed run must repeat, bit for bit, the steps that the killed one took unsaved."""
    base, run = write_model(tmp_path / "base", num_hidden_layers=1), tmp_path / "run"
    command = [x for x in command if not x.startswith(("model.", "precision="))]
    command += [f"model.pretrained={base}", "mesh=2x1", "lora.rank=2", "optimizer.offload=true"]
    command += ["lora.sites=[mlp.down]", "checkpoint.every=6", f"run_dir={run}"]
    killed = start(command, 2, target=main_killed_at_its_second_save)
    assert -signal.SIGKILL in [process.wait() for process in killed]
    before = curve(run)
    assert len(before) > 9
    first, second = reach(start(command, 2), run, len(before) + 1)
    first.signal(signal.SIGINT)
    assert [first.wait(), second.wait()] == [130, 130] and "resumed at step 6" in first.output
    assert curve(run)[: len(before)] == before
