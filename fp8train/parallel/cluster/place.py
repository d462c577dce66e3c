"""A process's place in its run, read from the environment. Nothing is probed. Needs no JAX."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass

from fp8train.errors import UsageError

COORDINATOR, COUNT, INDEX = "FP8TRAIN_COORDINATOR", "FP8TRAIN_NUM_PROCESSES", "FP8TRAIN_PROCESS_ID"

_SLURM_PORTS = range(20_000, 30_000)  # below those that Linux gives to outgoing connections


@dataclass(frozen=True)
class Place:
    """The coordinator's address, the number of processes, and this process's index."""

    host: str  # of the coordinator, which is process 0
    port: int
    count: int
    index: int

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def find_place(environment: Mapping[str, str]) -> Place | None:
    """Read this process's `Place` from the environment, or return None if it runs alone.

    Each of our variables outranks Slurm's.
    """
    given = {
        name: environment[name] for name in (COORDINATOR, COUNT, INDEX) if environment.get(name)
    }
    values = _from_slurm(environment) | given
    if not values or values.get(COUNT) == "1":
        return None
    if missing := [name for name in (COORDINATOR, COUNT, INDEX) if name not in values]:
        raise UsageError(
            f"{' and '.join(given)} is set, but not {' or '.join(missing)}. Set all three for a "
            "run of several processes, or none."
        )
    count = _number(COUNT, values[COUNT], range(1, 2**20))
    index = _number(INDEX, values[INDEX], range(count))
    address = re.fullmatch(
        r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", values[COORDINATOR].strip()
    )
    if not address or not 0 < int(address[3]) < 2**16:
        raise UsageError(
            f"{COORDINATOR}={values[COORDINATOR]} is not HOST:PORT. Give the host of process 0 "
            "and a free port on it, such as node1:29500."
        )
    host = address[1] or address[2]
    return Place("127.0.0.1" if host == "localhost" else host, int(address[3]), count, index)


def _number(name: str, text: str, allowed: range) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or int(text) not in allowed:
        raise UsageError(
            f"{name}={text} cannot work. Use a whole number from {allowed[0]} to {allowed[-1]:,}."
        )
    return int(text)


def _from_slurm(environment: Mapping[str, str]) -> dict[str, str]:
    """Derive the values of our three variables from Slurm's.

    Only a task of `srun` has a step's nodes: a batch script that calls us itself runs alone.
    """
    nodes = environment.get("SLURM_STEP_NODELIST")
    count = environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS")
    if not (nodes and count and "SLURM_PROCID" in environment):
        return {}
    job, step = (
        _number(name, environment.get(name, "0")[-9:], range(10**9))
        for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")
    )
    first = first_host(nodes)
    host = "localhost" if first == nodes else first
    port = _SLURM_PORTS[(job * 101 + step) % len(_SLURM_PORTS)]  # Jobs may share a node.
    return {COORDINATOR: f"{host}:{port}", COUNT: count, INDEX: environment["SLURM_PROCID"]}


def first_host(nodes: str) -> str:
    """Return the first host in one of Slurm's host lists.

    >>> first_host("gpu[007-009,012],cpu3"), first_host("r[2-3]n[08,11]-ib"), first_host("a,b[1-2]")
    ('gpu007', 'r2n08-ib', 'a')
    """
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes).partition(",")[0]
