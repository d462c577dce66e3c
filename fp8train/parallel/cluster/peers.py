"""A group of several processes, which talk through the key-value store of `jax.distributed`.

Whichever process fails first posts its `Ending` there, and a thread of every other one acts on it.
So no code has to pass an error on, and nobody waits in a collective for a process that has left.
"""

import collections
import contextlib
import ctypes
import itertools
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import NoReturn, TypeVar

import jax

from fp8train.compat import coordination_store
from fp8train.parallel.cluster.group import Ending, Group, announce
from fp8train.parallel.cluster.place import Place
from fp8train.parallel.cluster.watchdog import TICK, Watchdog, ticks

T = TypeVar("T")

_ENDING, _HEARTBEATS, _LEFT = "fp8train/ending", "fp8train/heartbeat", "fp8train/left"
_PARTING_SECONDS = 3.0  # for news to reach every live process
_RESUME = "Start all processes again to resume from the last checkpoint."


class Peers(Group):
    """A `Group` of several processes, which all end when any of them fails or falls silent."""

    def __init__(self, place: Place, timeout: float) -> None:
        """Start the heartbeat. Call it once `jax.distributed` is up.

        A lost process ends the rest within `timeout` seconds.
        """
        self.index, self.count, self._place = place.index, place.count, place
        self.hosts = [place.host, *["host unknown"] * (place.count - 1)]
        self._store = coordination_store()
        self._rounds: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        self._patience = max(timeout - 3 * _PARTING_SECONDS, timeout / 2)
        self._ending = threading.Lock()
        self._closed = threading.Event()
        self._lost: set[int] = set()
        self._coordinator = Watchdog(lambda *_: self._lose({0}))
        # Any thread may call C's `abort`, and a handler of `signal` would wait for the main one.
        self._on_abort = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: self._check_coordinator())
        self._earlier_handler = _set_abort_handler(self._on_abort)
        self._heartbeat = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._heartbeat.start()

    def introduce(self) -> None:
        """Learn every process's host name."""
        self.hosts = self.gather(socket.gethostname())

    def gather(self, value: T, channel: str = "main") -> list[T]:
        key = f"fp8train/gather/{channel}/{next(self._rounds[channel])}"
        self._store.key_value_set(f"{key}/{self.index}", json.dumps(value))
        if self.leads:
            values = ",".join(self._wait_for(f"{key}/{index}") for index in range(self.count))
            self._store.key_value_set(f"{key}/all", f"[{values}]")
        return json.loads(self._wait_for(f"{key}/all"))

    def close(self) -> None:
        """Wait for all processes to finish, and then shut `jax.distributed` down."""
        self.meet()
        self._closed.set()
        self._heartbeat.join()
        jax.distributed.shutdown()
        _set_abort_handler(self._earlier_handler)

    def abandon(self, ending: Ending) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):  # Launchers repeat them.
                signal.signal(number, signal.SIG_IGN)
        self._ending.acquire()  # Never released: a second caller waits here for the exit.
        agreed = [ending]
        telling = threading.Thread(target=self._tell, args=(agreed,), daemon=True)
        telling.start()
        telling.join(_PARTING_SECONDS)  # A coordinator that is frozen never answers.
        announce(agreed[-1])
        if self.leads:
            self._see_others_out()
        os._exit(agreed[-1].code)

    def blame(self, cause: str) -> NoReturn:
        """End the run after a failed collective, once process 0 has had time to say who is lost."""
        self._patience = min(self._patience, _PARTING_SECONDS)
        time.sleep(self._patience + 2)
        self.abandon(Ending(1, f"error: lost contact with a peer: {cause}. {_RESUME}"))

    def _wait_for(self, key: str) -> str:
        while True:
            try:  # A second at a time, so that signals are heard.
                return self._store.blocking_key_value_get(key, 1000)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise

    def _tell(self, agreed: list[Ending]) -> None:
        """Post our ending, unless another came first. That one is then ours too."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._store.key_value_set(f"{_ENDING}/first", json.dumps([self.index, *agreed[0]]))
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            agreed.append(self._posted_ending() or agreed[0])
            self._store.key_value_set(f"{_LEFT}/{self.index}", "yes")

    def _posted_ending(self) -> Ending | None:
        for _, posted in self._store.key_value_dir_get(_ENDING):
            index, code, message, stacks = json.loads(posted)
            source = f" [from {self.name(index)}]" * (index != self.index)
            return Ending(code, message + source, stacks)
        return None

    def _see_others_out(self) -> None:
        """Wait briefly for the others to exit. Process 0 holds the store, so it leaves last."""
        deadline = time.monotonic() + _PARTING_SECONDS
        while time.monotonic() < deadline:
            left = len(self._store.key_value_dir_get(_LEFT))
            time.sleep(TICK)
            if left >= self.count - len(self._lost):
                return

    def _beat(self) -> None:
        """Send heartbeats, and end this process if another posts an ending or falls silent.

        Process 0 listens for each one's heartbeat. The others need only its answers.
        """
        beats: dict[int, str] = {}
        silences = dict.fromkeys(range(1, self.count) if self.leads else (), 0.0)
        with self._coordinator:
            for beat, seconds in enumerate(ticks(until=self._closed)):
                if not self.leads:
                    self._coordinator.expect("an answer", self._patience)
                try:
                    self._store.key_value_set(f"{_HEARTBEATS}/{self.index}", str(beat), True)
                    ending = self._posted_ending()
                    heard = self._store.key_value_dir_get(_HEARTBEATS) if self.leads else []
                except jax.errors.JaxRuntimeError:
                    self._lose({0})
                if ending:
                    self.abandon(ending)
                earlier, beats = beats, {int(key.rpartition("/")[2]): n for key, n in heard}
                for index in silences:
                    silent = beats.get(index) == earlier.get(index)
                    silences[index] = silences[index] + seconds if silent else 0.0
                if lost := {index for index in silences if silences[index] > self._patience}:
                    self._lose(lost)

    def _lose(self, lost: set[int]) -> NoReturn:
        self._lost = lost
        names = ", ".join(map(self.name, sorted(lost)))
        cause = "it was killed, or its host or the network failed"
        self.abandon(Ending(1, f"error: lost contact with a peer, {names}: {cause}. {_RESUME}"))

    def _check_coordinator(self) -> None:
        """On an abort, report the loss of process 0 if that is the cause.

        JAX aborts the moment that process 0 dies. Any other abort is left to take its course.
        """
        time.sleep(TICK)
        if self._ending.locked() or not is_listening(self._place):
            self._lose({0})


def is_listening(place: Place) -> bool:
    try:
        socket.create_connection((place.host, place.port), timeout=1).close()
    except OSError:
        return False
    return True


def _set_abort_handler(handler: object) -> object:
    """Install a C function as the handler of SIGABRT, and return the one before."""
    install = ctypes.CDLL(None).signal
    install.restype = ctypes.c_void_p
    return ctypes.c_void_p(install(signal.SIGABRT, handler))
