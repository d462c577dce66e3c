"""A mirror on a real S3 server, over a network that fails."""

import contextlib
import itertools
import threading

import pytest

from fp8train.errors import Diverged, Failure
from fp8train.parallel.signals import Stopped
from fp8train.runs.folder import RunFolder
from fp8train.runs.mirror import lease
from fp8train.runs.mirror.background import mirrored
from fp8train.runs.mirror.restore import restore
from fp8train.stores.faults import StoreDown
from fp8train.stores.store import Store
from tests.helpers import small_config
from tests.mirror.folders import Job, begin, files_of, save, steps_in, strays, until


@pytest.fixture
def run(tmp_path):
    return begin(tmp_path / "run")


def mirror_of(run, url, *overrides):
    return mirrored(RunFolder(run), small_config(f"checkpoint.mirror={url}", *overrides))


def test_a_byte_that_changes_on_the_way_is_not_stored(s3, relay):
    relay.up = lambda piece: piece.replace(b"weights", b"weighty")
    with pytest.raises(StoreDown, match="BadDigest"):
        Store(s3).write("x", b"some weights")
    assert not Store(s3).list()


def test_dropped_connections_only_delay_the_copy(s3, relay, run, tmp_path):
    counts, dropped = itertools.count(1), []

    def lossy(piece):
        if b"/files/" in piece[:99] and len(dropped) < 6 and next(counts) % 3 == 0:
            return dropped.append(piece)
        return piece

    with mirror_of(run, s3) as mirror:
        relay.up = lossy
        for step in range(1, 6):
            save(run, step)
            mirror.follow()
        until(lambda: len(dropped) >= 6)
        mirror.settle()
    restore(s3, str(tmp_path / "fresh"))
    assert files_of(tmp_path / "fresh/checkpoints/5") == files_of(run / "checkpoints/5")
    assert steps_in(s3) == [1, 2, 3, 4, 5] and not strays(s3)


def test_an_outage_gets_one_notice_and_is_caught_up(s3, relay, run, notices):
    tries = []
    with mirror_of(run, s3) as mirror:
        relay.up = tries.append
        for step in (1, 2, 3):
            save(run, step)
            mirror.follow()
            tries.clear()
            until(lambda: len(tries) > 1)
        relay.mend()
        until(lambda: not mirror.behind())
    assert steps_in(s3) == [1, 2, 3] and not Store(s3).list("leases")
    assert len(notices) == 1 and "is falling behind (ConnectionClosedError)" in notices[0]


@pytest.mark.parametrize("ending", [None, Stopped(15), Diverged("")])
def test_a_run_that_ends_behind_says_so(s3, relay, run, notices, ending):
    with pytest.raises(Failure) as raised, mirror_of(run, s3) as mirror:
        save(run, 1)
        mirror.settle()
        relay.cut()
        save(run, 2)
        mirror.settle()
        if ending:
            raise ending
    diverged = isinstance(ending, Diverged)
    assert raised.value.exit_code == (3 if diverged else 1)
    assert "its newest checkpoint is of step 1" in (notices[-1] if diverged else str(raised.value))


def test_a_store_that_hangs_holds_up_neither_a_save_nor_the_end(s3, relay, run, monkeypatch):
    monkeypatch.setattr("fp8train.runs.mirror.background._PARTING_SECONDS", 0.1)
    hanging, free = threading.Event(), threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(free.set)
        stack.enter_context(pytest.raises(Failure, match=r"nothing arrived for timeout\.mirror"))
        mirror = stack.enter_context(mirror_of(run, s3, "timeout.mirror=0.1"))
        relay.up = lambda piece: (hanging.set(), free.wait(), None)[-1]
        save(run, 1)
        mirror.follow()
        hanging.wait()
        mirror.prune(run / "checkpoints/1")
        save(run, 2)
        mirror.settle()


def test_a_folder_resumes_while_its_store_is_down_and_a_fresh_one_does_not(
    s3, relay, run, tmp_path
):
    Job(run, s3).save(1).send().save(2).end()
    relay.cut()
    with pytest.raises(Failure, match="the store did not answer"):
        restore(s3, str(tmp_path / "fresh"))
    restore(s3, str(run))
    with mirror_of(run, s3) as mirror:
        relay.mend()
        mirror.settle()
    assert steps_in(s3) == [1, 2] and not (tmp_path / "fresh").exists()


def test_a_running_job_shows_signs_of_life(url, run, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 120)
    with mirror_of(run, url), pytest.raises(lease.MirrorTaken, match="is writing to"):
        restore(url, str(tmp_path / "second"))


def test_a_job_that_is_displaced_trains_on_and_fails_at_its_end(url, run, monkeypatch, notices):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0)
    with pytest.raises(Failure, match="lacks this job's work"), mirror_of(run, url) as mirror:
        Job(run.with_name("second"), url).save(7).send()
        save(run, 1)
        mirror.follow()
        until(lambda: notices)
        mirror.settle()
    assert steps_in(url) == [7] and len(notices) == 1 and "has taken over" in notices[0]
