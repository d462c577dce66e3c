"""Starts `jax.distributed`, within a set time, and shares out a host's GPUs."""

import errno
import math
import os
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

import jax

from fp8train.config.schema import Timeouts
from fp8train.errors import UsageError, first_line
from fp8train.parallel.cluster.group import Ending, Group, belong_to
from fp8train.parallel.cluster.peers import Peers, is_listening
from fp8train.parallel.cluster.place import COORDINATOR, COUNT, Place
from fp8train.parallel.cluster.watchdog import TICK

_SPARE_SECONDS = 60  # JAX's own timeouts abort the process, so ours run out first.


def join(place: Place, timeout: Timeouts) -> Peers:
    """Wait for the other processes. Call it before anything uses a device."""
    if place.index == 0:
        _check_port(place)
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    joined: Future[None] = Future()

    def connect() -> None:
        try:
            # Until process 0 is there, gRPC would wait ever longer between its tries.
            while place.index and not is_listening(place):
                time.sleep(TICK)
            jax.distributed.initialize(
                place.address,
                place.count,
                place.index,
                cluster_detection_method="deactivate",
                coordinator_bind_address=place.address if place.on_loopback else None,
                initialization_timeout=_longer(timeout.arrival),
                heartbeat_timeout_seconds=_longer(2 * timeout.peer),
            )
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=connect, name="join", daemon=True).start()
    try:
        joined.result(timeout.arrival)
    except TimeoutError:
        Group().abandon(Ending(1, f"error: {_absence(place, timeout.arrival)}"))
    except KeyboardInterrupt as stop:
        Group().abandon(Ending(getattr(stop, "exit_code", 130), f"stopped by {stop}"))
    except Exception as error:
        Group().abandon(Ending(1, f"error: could not join {place.address}: {first_line(error)}."))
    peers = Peers(place, timeout.peer)
    belong_to(peers)
    return peers


def _longer(seconds: float) -> int:
    return min(math.ceil(seconds), 10**6) + _SPARE_SECONDS


def _absence(place: Place, seconds: float) -> str:
    who = "a peer" if is_listening(place) else "a peer, process 0,"
    return (
        f"{who} never arrived at {place.address}: process {place.index} of {place.count} waited "
        f"{seconds:g} seconds. Check that all were started, with the same {COORDINATOR} and "
        f"{COUNT} and each with its own id, and that the port is open. Or raise timeout.arrival."
    )


def _check_port(place: Place) -> None:
    """Raise if the coordinator's port is taken or forbidden.

    gRPC would share the port with another run's coordinator, and mix up their processes.
    """
    family = socket.AF_INET6 if ":" in place.host else socket.AF_INET
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((place.host if place.on_loopback else "", place.port))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
            raise UsageError(
                f"cannot listen on port {place.port}: {error.strerror}. "
                f"Give {COORDINATOR} another port."
            ) from error


def take_own_gpus(group: Group) -> None:
    """Limit JAX to this process's share of the GPUs that it sees."""
    visible = sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*"))
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        visible = [name for name in chosen.split(",") if name.strip()]
    own = share_of_gpus(group.gather([group.hosts[group.index], visible]), group.index)
    if own is not None and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))


def share_of_gpus(views: Sequence[Sequence[Sequence[str]]], index: int) -> range | None:
    """Return which of its visible GPUs process `index` takes, or None for all of them.

    Processes that see the same GPUs of the same host split them.

    >>> views = [["a", list("0123")], ["b", list("0123")], ["a", list("0123")]]
    >>> [share_of_gpus(views, index) for index in range(3)]
    [range(0, 2), None, range(2, 4)]

    Under Slurm's --gpus-per-task, each task has a GPU of its own, and each calls it 0.

    >>> share_of_gpus([["a", ["0"]], ["a", ["0"]]], 1)
    """
    sharers = [other for other, view in enumerate(views) if view == views[index]]
    each, rest = divmod(len(views[index][1]), len(sharers))
    if len(sharers) == 1 or not each or rest:
        return None
    first = each * sharers.index(index)
    return range(first, first + each)
