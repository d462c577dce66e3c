"""How real processes meet, agree and end. They train nothing; `test_faults.py` does."""

import signal
import socket

import pytest

from benchmarks.processes import free_port
from tests.cluster import bodies


@pytest.fixture(scope="module")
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


@pytest.fixture(scope="module")
def checked(run, tmp_path_factory):
    """Returns a function that asserts that both processes passed one of `bodies.check`."""
    folder = tmp_path_factory.mktemp("checks")
    processes = run("check", folder)

    def passed(name):
        for process in processes:
            process.wait(100)
            assert f"{name} passed" in process.output, process.output
        return processes[0].output, folder / name

    return passed


@pytest.mark.slow
def test_the_check_at_the_start_shows_what_differs(checked):
    checked("differ")


def test_the_run_folder_must_be_shared_and_have_room(checked):
    _, folder = checked("share")
    assert [path.name for path in folder.rglob("*")] == ["other"]
    checked("fill")


def test_a_kernel_that_fails_or_dawdles_on_one_process_falls_back_on_all(checked):
    output, _ = checked("prove")
    assert "doubling fails its check on the cpu of process 1" in output


def test_hosts_that_disagree_about_their_compile_cache_do_without_it(checked):
    output, folder = checked("cache")
    assert f"does not find those of process 0 in {folder}/other" in output
    assert not list(folder.glob("one/*probe*"))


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


LOSSES = [(victim, number) for victim in (0, 2) for number in ("SIGKILL", "SIGSTOP")]


@pytest.fixture(scope="module")
def waiting(run):
    """The groups that each wait for a timeout. They do that side by side."""
    groups = {}
    for victim, number in LOSSES:
        groups[victim, number] = ready(run("idle", count=3))
        groups[victim, number].pop(victim).signal(signal.Signals[number])
    alone = [*run("idle", arrival=1, only=[0]), *run("idle", arrival=1, only=[1])]
    return groups | {"abort": run("abort"), "alone": alone}


@pytest.mark.parametrize(("victim", "number"), LOSSES)
def test_the_others_name_a_lost_peer(waiting, victim, number):
    ended(waiting[victim, number], 1, f"error: lost contact with a peer, process {victim} (")


def test_an_abort_of_its_own_is_not_blamed_on_the_coordinator(waiting):
    first, second = waiting["abort"]
    assert second.wait(50) == -signal.SIGABRT
    ended([first], 1, "lost contact with a peer, process 1 (")


def test_a_peer_that_never_arrives_is_missed(waiting):
    ended(waiting["alone"], 1, "never arrived at 127.0.0.1:")


def test_a_port_in_use_is_refused(start, tmp_path):
    with socket.create_server(("127.0.0.1", port := free_port()), reuse_port=True):
        ended(start(["train", f"run_dir={tmp_path}"], 2, only=[0], port=port), 2, f"port {port}")
