"""Meshes and batches that span processes, with stand-ins for their devices."""

import os
from types import SimpleNamespace

import pytest

from fp8train.errors import UsageError
from fp8train.parallel import devices
from fp8train.parallel.placement import own_rows

HOSTS = ["a", "b", "a", "b"]  # as Slurm numbers its tasks under --distribution=cyclic
GPUS = [SimpleNamespace(id=n, process_index=n // 2, device_kind="H100") for n in range(8)]


@pytest.fixture(autouse=True)
def ids_for_a_mesh(monkeypatch):
    monkeypatch.setattr(devices, "arrange", lambda ordered, shape: [d.id for d in ordered])


def test_the_model_axis_stays_within_a_host_where_it_can(notices):
    assert devices.across_hosts(GPUS, (2, 4), HOSTS) == [0, 1, 4, 5, 2, 3, 6, 7]
    assert not notices
    devices.across_hosts(GPUS, (1, 8), HOSTS)
    assert "across hosts" in notices[0]


def test_a_mesh_that_does_not_fit_is_refused():
    with pytest.raises(UsageError, match=r"the 4 processes have 8 \(H100\). Use mesh=8x1 or 4x2"):
        devices.across_hosts(GPUS, (2, 2), HOSTS)
    with pytest.raises(UsageError, match="do not split over 4 processes"):
        devices.global_mesh((3, 2), HOSTS)


def test_a_run_takes_nvidias_remedy_for_hangs_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setenv("NCCL_LAUNCH_MODE", "PARALLEL")
    devices.global_mesh(None, HOSTS[:1])
    assert os.environ.pop("NCCL_LAUNCH_MODE") == "PARALLEL"
    devices.global_mesh(None, HOSTS[:1])
    assert os.environ["NCCL_LAUNCH_MODE"] == "GROUP"


def test_a_process_owns_its_rows_of_each_microbatch():
    shard = (slice(None), slice(2, 4), slice(None))
    sharding = SimpleNamespace(addressable_devices_indices_map=lambda _: {0: shard, 1: shard})
    assert own_rows(SimpleNamespace(shape=(2, 4, 17), sharding=sharding)) == [2, 3, 6, 7]
