"""How real processes meet, agree and end. They train nothing; `test_faults.py` does."""

import signal
import socket

import pytest

from benchmarks.processes import free_port
from tests.cluster import bodies


@pytest.fixture
def run(start):
    def launch(name, *rest, count=2, arrival=120, **options):
        return start([name, arrival, *rest], count, target=bodies.main, **options)

    return launch


def ended(processes, code, message):
    """Well before JAX's own timeouts, which are over a minute here."""
    for process in processes:
        assert process.wait(50) == code, process.output
        assert message in process.output


def ready(processes):
    for process in processes:
        process.wait_until(lambda process=process: "ready" in process.output)
    return processes


def test_processes_agree_and_one_prints(run):
    processes = run("agree", count=3)
    ended(processes, 0, "")
    assert ["only once" in process.output for process in processes] == [True, False, False]


def test_a_kernel_that_fails_or_dawdles_on_one_process_gives_way_on_all(run, tmp_path):
    processes = run("prove", tmp_path)
    ended(processes, 0, "")
    assert "doubling fails its check on the cpu of process 1" in processes[0].output


def test_hosts_that_disagree_about_their_compile_cache_do_without_it(run, tmp_path):
    processes = run("cache", tmp_path / "one", tmp_path / "other")
    ended(processes, 0, "")
    assert f"does not find those of process 0 in {tmp_path}/other" in processes[0].output
    assert not list(tmp_path.glob("one/*probe*"))


def test_the_failure_of_one_is_the_failure_of_all(run):
    first, second = run("refuse")
    ended([first], 2, "error: one host has a typo. [from process 1 (")
    ended([second], 2, "error: one host has a typo.\n")


def test_a_bug_keeps_its_traceback(run):
    processes = run("crash")
    ended(processes, 1, "error: KeyError")
    assert ["Traceback" in process.output for process in processes] == [False, True]


def test_a_signal_before_the_first_step_stops_all(run):
    processes = ready(run("idle"))
    processes[1].signal(signal.SIGTERM)
    ended(processes, 143, "stopped by SIGTERM")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("victim", [0, 2])
def test_the_others_name_a_lost_peer(run, victim, number):
    processes = ready(run("idle", count=3))
    processes.pop(victim).signal(number)
    ended(processes, 1, f"error: lost contact with a peer, process {victim} (")


def test_an_abort_of_its_own_is_not_blamed_on_the_coordinator(run):
    first, second = run("abort")
    assert second.wait(50) == -signal.SIGABRT
    ended([first], 1, "lost contact with a peer, process 1 (")


def test_a_peer_that_never_arrives_is_missed(run):
    alone = [*run("idle", arrival=1, only=[0]), *run("idle", arrival=1, only=[1])]
    ended(alone, 1, "never arrived at 127.0.0.1:")


def test_a_port_in_use_is_refused(start, tmp_path):
    with socket.create_server(("127.0.0.1", port := free_port()), reuse_port=True):
        ended(start(["train", f"run_dir={tmp_path}"], 2, only=[0], port=port), 2, f"port {port}")


@pytest.mark.parametrize(
    ("what", "code", "shown"),
    [
        ("settings", 2, "optimizer.lr: 1.0 -> 2.0"),
        ("versions", 2, " -> 0.1"),
        ("data", 2, "differ in their data"),
        ("paths", 0, ""),
    ],
)
def test_the_check_at_the_start_shows_what_differs(run, what, code, shown):
    ended(run("differ", what), code, shown)


def test_the_run_folder_must_be_shared_and_have_room(run, tmp_path):
    (other := tmp_path / "other").mkdir()
    ended(run("share", tmp_path, other), 2, "is not shared: process 1 (")
    assert list(tmp_path.iterdir()) == [other]
    ended(run("fill", tmp_path), 1, "Make room")
