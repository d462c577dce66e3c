"""Predicts a step's time: each kernel by its roofline, with collectives on a second stream."""

import collections
import functools
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from fp8train.costs.account import kernel_bytes
from fp8train.costs.fusion import Fusion, Schedule
from fp8train.costs.graph import Work
from fp8train.costs.liveness import is_free
from fp8train.costs.placement import Placement
from fp8train.costs.primitives import KERNELS
from fp8train.costs.rates import LAUNCH_SECONDS, OWN_RATE, Rates
from fp8train.costs.reading import scope_of
from fp8train.tools.plan.tracing import Step

BOUNDS = ("compute", "memory", "interconnect")
_ELEMENTWISE = "elementwise"
_COMBINED_BYTES = 2**16  # XLA joins smaller sums into one collective.


@dataclass
class Part:
    """One device's totals for the kernels of one kind in one region of the model."""

    flops: float = 0
    hbm_bytes: float = 0
    seconds: float = 0


@dataclass
class Timing:
    """A step's predicted seconds on one device, and where they go."""

    seconds: float = 0
    busy: dict[str, float] = field(default_factory=lambda: dict.fromkeys(BOUNDS, 0.0))
    parts: dict[tuple[str, str], Part] = field(
        default_factory=lambda: collections.defaultdict(Part)
    )
    collective_bytes: dict[str, float] = field(default_factory=lambda: collections.defaultdict(int))
    host_bytes: float = 0  # to and from host memory, under `optimizer.offload`
    host_seconds: float = 0

    @property
    def bound(self) -> str:
        """Which of `BOUNDS` is busy for longest. A kernel counts for the one that limits it."""
        return max(self.busy, key=self.busy.__getitem__)

    @property
    def traffic_bytes(self) -> float:
        """The bytes that the kernels other than matmuls and attention read and write."""
        return sum(x.hbm_bytes for (_, kind), x in self.parts.items() if kind == _ELEMENTWISE)

    @property
    def waiting(self) -> float:
        """The time in which only collectives run."""
        return max(self.seconds - self.host_seconds - self.busy["compute"] - self.busy["memory"], 0)


def timing_of(step: Step, rates: Rates) -> Timing:
    timing = Timing()
    timing.seconds = _Clock(step.placement, rates, timing).run(step.lowered.schedule, 1)
    return timing


@dataclass
class _Clock:
    placement: Placement
    rates: Rates
    timing: Timing

    def run(self, schedule: Schedule, runs: float) -> float:
        """Return the seconds of one run of `schedule`, and add `runs` of it to the totals."""
        durations, combined = [], set()
        for kernel in schedule.kernels:
            node, seconds = kernel.root, 0.0
            transfers = self.placement.transfers(node)
            for transfer in transfers:
                self.timing.collective_bytes[transfer.kind] += runs * transfer.payload
                if transfer.kind == "all-reduce" and transfer.payload < _COMBINED_BYTES:
                    if transfer.axes in combined:
                        continue
                    combined.add(transfer.axes)
                seconds += self.rates.seconds(transfer, self.placement.mesh)
            self.timing.busy["interconnect"] += runs * seconds
            if kernel.bodies:
                trips = self.placement.trips(node) if node.name == "loop" else 1
                dearest = max(kernel.bodies, key=_size)
                seconds = trips * self.run(dearest, runs * trips)
            elif not transfers and not is_free(kernel, self.placement):
                seconds = self._kernel(kernel, runs)
            durations.append((bool(transfers), seconds))
        return overlapped(schedule, durations)

    def _kernel(self, kernel: Fusion, runs: float) -> float:
        flops, computing, kind = 0.0, 0.0, _ELEMENTWISE
        for node in kernel.nodes:
            for work in node.work:
                count = work.flops * self.placement.share(node.split)
                flops += count
                own = node.name in KERNELS and work.unit == "matmul"
                computing += count / self.rates.flops(work) / (OWN_RATE if own else 1)
                kind = _kind(work) or kind
        moved = kernel_bytes(kernel, self.placement)
        seconds = LAUNCH_SECONDS + max(computing, moved / self.rates.memory)
        self.timing.busy["compute" if computing > moved / self.rates.memory else "memory"] += (
            runs * seconds
        )
        part = self.timing.parts[_region(kernel.root.stack), kind]
        part.flops += runs * flops
        part.hbm_bytes += runs * moved
        part.seconds += runs * seconds
        return seconds


def _kind(work: Work) -> str | None:
    if work.unit == "matmul":
        narrow = {"float8": "FP8", "float4": "FP4"}.get(work.dtype.partition("_")[0])
        return f"{narrow or work.dtype} matmul"
    return "cuDNN attention" if work.unit == "attention" else None


def _size(schedule: Schedule) -> float:
    return sum(work.flops for k in schedule.kernels for node in k.nodes for work in node.work)


@functools.cache
def _region(stack: str) -> str:
    """Return the model's region for a name stack: its outermost known scope, or "other"."""
    scopes = scope_of(stack).split("/")
    return next((name for name in scopes if name in ("attention", "mlp", "head", "dense")), "other")


def overlapped(schedule: Schedule, durations: Sequence[tuple[bool, float]]) -> float:
    """Return a schedule's seconds when compute and collectives run on two streams.

    Each stream starts its first kernel in program order whose operands are ready.

    `durations` say whether each kernel is a collective. Nothing overlaps across a loop's trips.
    """
    if not any(collective for collective, _ in durations):
        return sum(seconds for _, seconds in durations)
    writer = {value: at for at, kernel in enumerate(schedule.kernels) for value in kernel.writes}
    waits, followers = [], collections.defaultdict(list)
    for at, kernel in enumerate(schedule.kernels):
        needs = {writer[value] for value in kernel.reads if value in writer}
        waits.append(len(needs))
        for earlier in needs:
            followers[earlier].append(at)
    ready: dict[bool, list[int]] = {False: [], True: []}
    for at, count in enumerate(waits):
        ready[durations[at][0]] += [at] * (count == 0)
    running: dict[bool, tuple[float, int]] = {}
    now = 0.0
    while True:
        for stream, queue in ready.items():
            if queue and stream not in running:
                at = heapq.heappop(queue)
                running[stream] = now + durations[at][1], at
        if not running:
            return now
        now, done = running.pop(min(running, key=running.__getitem__))
        for at in followers[done]:
            waits[at] -= 1
            if not waits[at]:
                heapq.heappush(ready[durations[at][0]], at)
