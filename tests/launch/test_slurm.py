"""The batch script, on a real Slurm of one node, in a network that has only loopback."""

import os
import socket
import subprocess
import sys
import time

import pytest

from benchmarks.processes import logged_steps
from tests.helpers import ROOT, SMALL, read_metrics, read_summary

pytestmark = pytest.mark.slow

# With no munge, this trusts whoever reaches it. Nothing outside its namespace can.
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000
PartitionName=all Nodes=ALL Default=YES
"""
# As process 1 of its own namespace, the shell takes every daemon and job with it.
DAEMONS = """\
ip link set lo up && ip address add 127.0.0.2/8 dev lo || exit
slurmctld -D 2> slurmctld.log &
slurmd -D 2> slurmd.log &
echo up && read -r _
"""


@pytest.fixture
def slurm(needs, tmp_path_factory, tmp_path):
    """Runs one of Slurm's commands in `tmp_path`."""
    needs("slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--pid", "true"]).returncode:
        pytest.skip("Slurm's daemons need root, and namespaces of their own")
    folder = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder))
    (folder / "fp8train").write_text(f'#!/bin/sh\nexec {sys.executable} -m fp8train "$@"\n')
    (folder / "fp8train").chmod(0o755)
    environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    environment["PATH"] = f"{folder}:{environment['PATH']}"
    environment["PYTHONPATH"] = str(ROOT)
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    apart = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", DAEMONS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(apart, env=environment, cwd=folder, **pipes) as cluster:
        assert cluster.stdout.readline()

        def run(*command):
            inside = ["nsenter", f"--target={cluster.pid}", "--net", *command]
            return subprocess.check_output(inside, env=environment, cwd=tmp_path, text=True).strip()

        yield run


def test_a_job_saves_before_its_limit_requeues_and_finds_its_run(slurm, corpus, tmp_path):
    def wait_until(happened):
        deadline = time.monotonic() + 600
        while not happened():
            logs = [log.read_text() for log in tmp_path.glob("*.log")]
            assert time.monotonic() < deadline and "exit code 2" not in str(logs), logs
            time.sleep(0.1)

    data = tmp_path / "it's a corpus, $1 (*).txt"
    data.write_text(corpus.read_text())
    overrides = [*SMALL, "model.layers=1", "precision=fp32", "steps=150", "log.every=1"]
    overrides += ["data.val_fraction=0"]  # No evaluation needs compiling.
    options = ["--parsable", "--ntasks-per-node=2", "--time=60"]
    job = slurm("sbatch", *options, ROOT / "launch/slurm.sh", *overrides, f"data.path={data}")
    wait_until(lambda: any(map(logged_steps, tmp_path.glob("runs/*"))))

    def state():
        time.sleep(0.2)
        return slurm("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")

    slurm("scancel", "--batch", "--signal=USR1", job)  # What --signal sends before the limit.
    wait_until(lambda: state() in ("PENDING", "FAILED", "COMPLETED"))
    (run,) = tmp_path.glob(f"runs/slurm-{job}-*")
    stopped = read_summary(run)
    assert (stopped["status"], stopped["devices"]["processes"]) == ("stopped", 2)

    wait_until(lambda: state() in ("FAILED", "COMPLETED"))
    log = (tmp_path / f"fp8train-{job}.log").read_text()
    assert state() == "COMPLETED", log
    assert f"saved step {stopped['step']}" in log and f"resumed at step {stopped['step']}" in log
    assert [row["step"] for row in read_metrics(run)] == list(range(1, 151))
