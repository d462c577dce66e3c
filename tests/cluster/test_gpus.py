"""A run that was meant for GPUs, and the links between them."""

import pytest

from fp8train.parallel import links
from fp8train.parallel.cluster import gpus
from fp8train.parallel.devices import local_mesh
from tests.helpers import SMALL

ASKING = [("FP8TRAIN_REQUIRE_GPU", "1"), ("SLURM_GPUS_ON_NODE", "8"), ("SLURM_JOB_GPUS", "0")]


@pytest.mark.parametrize(("name", "value"), ASKING)
def test_finding_none_ends_a_job_that_asked_for_them(cli, cuda_extra, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    outcome = cli("train", *SMALL, "mesh=64x8")
    assert outcome.code == 1
    assert outcome.err.startswith("error: this job asked for GPUs, and JAX finds none: JAX_PLATF")


@pytest.mark.parametrize(
    ("environment", "installed", "notice"),
    [
        ({}, True, "using the CPU"),
        ({"FP8TRAIN_REQUIRE_GPU": "1"}, False, "the cuda extra is not installed"),
        ({"FP8TRAIN_REQUIRE_GPU": "0", "SLURM_GPUS_ON_NODE": "8"}, True, None),
        ({"JAX_PLATFORMS": "cpu", "SLURM_GPUS_ON_NODE": "0"}, True, None),
        ({}, False, None),
    ],
)
def test_otherwise_only_a_surprise_gets_a_notice(
    notices, monkeypatch, environment, installed, notice
):
    monkeypatch.setattr(gpus, "_has_cuda_extra", lambda: installed)
    gpus.report_no_gpu(environment)
    assert [notice in said for said in notices] == [True] * bool(notice)


def test_the_likely_cause(tmp_path, monkeypatch):
    def no_library(name):
        raise OSError(name)

    assert "hides them" in gpus.likely_cause({"CUDA_VISIBLE_DEVICES": ""}, tmp_path)
    assert "was given no GPU" in gpus.likely_cause({}, tmp_path)
    version = tmp_path / "proc/driver/nvidia/version"
    for path in (tmp_path / "dev/nvidiactl", version):
        path.parent.mkdir(parents=True)
        path.write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19")
    assert "version 535, and CUDA 13 needs 580" in gpus.likely_cause({}, tmp_path)
    version.write_text(
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release"
    )
    monkeypatch.setattr(gpus.ctypes, "CDLL", no_library)
    assert "LD_LIBRARY_PATH" in gpus.likely_cause({}, tmp_path)


def test_bandwidth_is_that_of_a_ring(monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr(links, "perf_counter", lambda: next(ticks) / 2)
    mesh = local_mesh((4, 2))
    assert [links.bandwidth(mesh, axis, 1024) for axis in ("data", "model")] == [3072, 2048]


def test_only_a_slow_axis_between_processes_looks_like_tcp():
    rates = {"data": 3e9, "model": 3e9, "other": 40e9}
    (notice,) = links.slow_links(rates, {"data": True, "model": False, "other": True})
    assert notice.startswith('the "data" axis carries 3 GB/s, which looks like TCP')
