"""Predicts a step's time: each kernel by its roofline, with collectives on a second stream."""

import collections
import functools
from dataclasses import dataclass, field
from typing import Any

from fp8train.costs.account import kernel_bytes
from fp8train.costs.fusion import Fusion, Schedule
from fp8train.costs.graph import Node, Work
from fp8train.costs.liveness import is_free
from fp8train.costs.placement import Placement, Transfer
from fp8train.costs.rates import LAUNCH_SECONDS, Rates
from fp8train.costs.reading import scope_of
from fp8train.parallel.compiler import JOINED_GATHER_BYTES
from fp8train.tools.plan import kernels
from fp8train.tools.plan.overlap import overlapped
from fp8train.tools.plan.relayout import relayout
from fp8train.tools.plan.tracing import Step

BOUNDS = ("compute", "memory", "interconnect")
_ELEMENTWISE = "elementwise"
_SMALL_BYTES = 2**16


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

    def run(self, schedule: Schedule, runs: float, unrolled: float = 1) -> float:
        """Return the seconds of one run of `schedule`, and add `runs` of it to the totals.

        So many of them are `unrolled` into one program.
        """
        durations, copying = [], 0.0
        seen: set[Any] = set()
        for kernel in schedule.kernels:
            node, transfers = kernel.root, self.placement.transfers(kernel.root)
            seconds = sum(self._collective(x, node, unrolled, seen) for x in transfers)
            for transfer in transfers:
                self.timing.collective_bytes[transfer.kind] += runs * transfer.payload
            self.timing.busy["interconnect"] += runs * seconds
            if kernel.bodies:
                trips = self.placement.trips(node) if node.name == "loop" else 1
                together = trips if node.params.get("unrolled") else 1
                seconds = trips * self.run(max(kernel.bodies, key=_size), runs * trips, together)
            elif not transfers and not is_free(kernel, self.placement):
                seconds = self._kernel(kernel, runs)
            elif moved := relayout(node, self.placement).traffic:
                copying += self._charge(kernel, _ELEMENTWISE, runs, moved)
            durations.append((bool(transfers), seconds))
        return copying + overlapped(schedule, durations, self.rates.beside_collectives)

    def _collective(self, transfer: Transfer, node: Node, unrolled: float, seen: set[Any]) -> float:
        """Its seconds. XLA joins small sums, and those of weights, which then share one latency.

        Among unrolled layers, it joins the gathers of several, and no sums of gradients.
        """
        whole = self.rates.seconds(transfer, self.placement.mesh)
        latency = self.rates.seconds(transfer._replace(payload=0), self.placement.mesh)
        small, gathers = transfer.payload < _SMALL_BYTES, "gather_weight" in node.stack
        if not (small or gathers or ("weight_grad" in node.stack and unrolled == 1)):
            return whole
        if (kind := (transfer.kind, transfer.axes)) in seen:
            return whole - latency
        seen.add(kind)
        layers = max(min(JOINED_GATHER_BYTES / transfer.payload, unrolled), 1)
        return whole - latency + latency / layers

    def _kernel(self, kernel: Fusion, runs: float) -> float:
        flops, computing, issuing, kind = 0.0, 0.0, 0.0, _ELEMENTWISE
        for node in kernel.nodes:
            share = self.placement.share(node.split)
            issuing += kernels.instructions(node) * share / self.rates.instructions
            for work in node.work:
                flops += work.flops * share
                computing += work.flops * share / self.rates.flops(work) / kernels.rate(node)
                kind = _kind(work) or kind
        moved = kernel_bytes(kernel, self.placement)
        return self._charge(kernel, kind, runs, moved, flops, max(computing, issuing))

    def _charge(
        self,
        kernel: Fusion,
        kind: str,
        runs: float,
        moved: float,
        flops: float = 0,
        computing: float = 0,
    ) -> float:
        """Add a kernel's runs to the totals, and return the seconds of one."""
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
    return "attention" if work.unit == "attention" else None


def _size(schedule: Schedule) -> float:
    return sum(work.flops for k in schedule.kernels for node in k.nodes for work in node.work)


@functools.cache
def _region(stack: str) -> str:
    """Return the model's region for a name stack: its outermost known scope, or "other"."""
    scopes = scope_of(stack).split("/")
    return next((name for name in scopes if name in ("attention", "mlp", "head", "dense")), "other")
