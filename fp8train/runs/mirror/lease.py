"""The sign of life by which a job keeps a second one out of its mirror.

It only spares a live job from being displaced. The index is what keeps two jobs' files apart.
"""

import contextlib
import json
import re
import secrets
import socket
import time
from pathlib import Path

from fp8train.errors import UsageError, printable
from fp8train.runs.mirror.index import JOB
from fp8train.stores.store import Absent, Store
from fp8train.tracking.console import say

BEAT_SECONDS = 5.0
LEASE_SECONDS = 15.0
_BOOT = Path("/proc/sys/kernel/random/boot_id")


class MirrorTaken(UsageError):
    """Another job is writing to the mirror, or has written to it since this one last did."""


def place_of(run: Path) -> str:
    """Name a folder among those of all machines. Clones of one image may share a host name."""
    boot = f" (boot {_BOOT.read_text()[:8]})" if _BOOT.exists() else ""
    return f"{socket.gethostname()}{boot}:{run}"


def renew(store: Store, job: str, run: Path) -> None:
    """Show that `job` is alive, in the folder `run`."""
    store.write(f"leases/{job}", json.dumps([place_of(run), time.time()]).encode())


def release(store: Store, job: str) -> None:
    store.delete(f"leases/{job}")


def outdated(store: Store, job: str) -> list[str]:
    """List the leases of the jobs before `job`, and of any that was killed as it claimed."""
    found = (re.fullmatch(f"leases/({JOB})", name) for name in store.list("leases"))
    return [x[0] for x in found if x and x[1] != job and x[1][:6] <= job[:6]]


def check_writable(store: Store) -> None:
    """Refuse credentials that can read, but cannot write or delete."""
    renew(store, trial := f"000000-{secrets.token_hex(4)}", Path())
    release(store, trial)


def refuse_if_alive(store: Store, job: str, own: Path | None) -> None:
    """Wait until the lease of `job` runs out, and raise `MirrorTaken` if it is renewed first.

    A job that ran in the folder `own` has ended, or it would still hold that folder's lock.
    """
    if not (job and (first := _lease(store, job))) or (own and first[0] == place_of(own)):
        return
    if (left := LEASE_SECONDS - max(time.time() - first[1], 0)) > 1:
        say(
            f"waiting up to {left:.0f} s, to see whether another job still writes to {store.url}..."
        )
    end = time.monotonic() + left
    while time.monotonic() < end:
        time.sleep(BEAT_SECONDS / 5)
        if not (latest := _lease(store, job)):
            return
        if latest != first:
            raise MirrorTaken(
                f"another job, in {printable(first[0][:200])}, is writing to {store.url}. Stop it, "
                "or choose another checkpoint.mirror."
            )


def _lease(store: Store, job: str) -> tuple[str, float] | None:
    with contextlib.suppress(Absent, ValueError, TypeError):
        place, renewed = json.loads(store.read(f"leases/{job}"))
        return str(place), float(renewed)
    return None
