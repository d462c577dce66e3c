"""Runs trials in a process of their own, which a kernel may hang or crash at no cost to the run."""

import contextlib
import logging
import signal
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from subprocess import Popen
from threading import Lock
from typing import Any

import cloudpickle
import jax

from fp8train.children import child, line_to_parent
from fp8train.errors import Failure, first_line, warn
from fp8train.kernels.trials.trial import THREADS, Attempt, Trial, Verdict
from fp8train.parallel.cluster.watchdog import TICK
from fp8train.parallel.stopping import time_limit

log = logging.getLogger(__name__)

_START_SECONDS = 300  # Importing JAX from a cold network disk takes minutes.
_PROGRESS, _COMPILE_ALL = "progress", "compile all"


class _Lost(Exception):
    """The child has hung or died."""


class _Unavailable(Exception):
    """No child can use the device."""


Verdicts = Iterator[tuple[Trial, Verdict]]


def verdicts(trials: Sequence[Trial], device: Any, seconds: float) -> Verdicts:
    """Run the trials, skipping a kernel's others once it fails. Each stage may take `seconds`."""
    pending, ahead = list(trials), True
    try:
        while pending:
            for verdict in _in_a_child(pending, device, seconds, ahead=ahead):
                yield _settle(pending, verdict)
            ahead = False  # Compiled one by one, a crash can be blamed on its kernel.
    except _Unavailable as why:
        warn(
            f"the kernels are checked in the run's own process, which a faulty one would end: a "
            f"second process cannot use the {device.device_kind} ({why}).",
            once=True,
        )
        yield from verdicts_here(pending, device, seconds)


def verdicts_here(trials: Sequence[Trial], device: Any, seconds: float) -> Verdicts:
    """Run the trials in this process, where a kernel that hangs ends the run."""
    pending = list(trials)
    while pending:
        what = f"the check of {pending[0].call.kernel.name}"
        with time_limit(what, seconds, "Use kernels=xla, or raise timeout.kernel") as renew:
            if (verdict := Attempt(pending[0], device, renew).verdict()) is None:
                raise Failure(f"the {device.device_kind} has no memory free for {what}.")
        yield _settle(pending, verdict)


def _settle(pending: list[Trial], verdict: Verdict) -> tuple[Trial, Verdict]:
    """Take the first trial out of `pending`; and after a fault, the others of its kernel."""
    trial = pending.pop(0)
    if verdict.fault:
        pending[:] = [other for other in pending if other.call.kernel != trial.call.kernel]
    return trial, verdict


def _in_a_child(
    pending: list[Trial], device: Any, seconds: float, *, ahead: bool
) -> Iterator[Verdict]:
    """Yield verdicts on `pending[0]`, which the caller removes, for as long as one child lives.

    With `ahead`, the child first compiles all trials in parallel.
    """
    sent = list(pending)
    with _started(device) as (line, process):

        def ask(request: Any, limit: float = seconds) -> Any:
            with contextlib.suppress(EOFError, OSError):
                line.send(request)
                # In ticks, so that time spent suspended does not count.
                while any(line.poll(TICK) for _ in range(round(limit / TICK) + 1)):
                    if (answer := line.recv()) != _PROGRESS:
                        return answer
                raise _Lost(f"it hung for {limit:g} seconds")
            code = process.wait()
            how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            raise _Lost(f"it ended its process with {how}")

        try:
            ordinal = device.local_hardware_id if device.platform == "gpu" else None
            kind = ask((ordinal, cloudpickle.dumps(sent)), _START_SECONDS)
        except _Lost as why:
            raise _Unavailable(why) from None
        if kind != device.device_kind:
            raise _Unavailable(f"it finds: {kind}")
        try:
            if ahead:
                ask(_COMPILE_ALL)
        except _Lost:
            return
        verdict = Verdict()
        while pending and not verdict.raised:
            try:
                verdict = ask(sent.index(pending[0]))
            except _Lost as why:
                verdict = Verdict(str(why), raised=True)
            if verdict is None:
                raise _Unavailable("too little memory is free")
            yield verdict


@contextlib.contextmanager
def _started(device: Any) -> Iterator[tuple[Connection, Popen[bytes]]]:
    """Start a child. It preallocates no memory, since the run may already hold its own share."""
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    variables |= {"JAX_PLATFORMS": "cpu"} if device.platform == "cpu" else {}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            with child(serve, variables, output) as started:
                yield started
        finally:
            output.seek(0)
            log.debug(f"the process that checked the kernels wrote:\n{output.read()}")


def serve() -> None:
    """Receive the trials, in the child, and then run each one that the parent asks for."""
    line, lock = line_to_parent(), Lock()
    logging.basicConfig()
    logging.getLogger("fp8train").setLevel(logging.DEBUG)

    def send(message: Any = _PROGRESS) -> None:
        with lock:
            line.send(message)

    ordinal, trials = line.recv()
    try:
        if ordinal is not None:
            jax.config.update("jax_cuda_visible_devices", str(ordinal))
        (device,) = jax.device_put(0).block_until_ready().devices()
        attempts = [Attempt(trial, device, send) for trial in cloudpickle.loads(trials)]
    except Exception as error:
        return send(first_line(error))
    send(device.device_kind)
    while True:
        if (request := line.recv()) == _COMPILE_ALL:
            with ThreadPoolExecutor(THREADS) as threads:
                send(list(threads.map(lambda x: x.compile_fault(all_of_it=True), attempts)))
        else:
            send(attempts[request].verdict())
