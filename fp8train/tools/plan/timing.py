"""Predicts a step's time: each kernel by its roofline, with collectives on a second stream."""

import functools
from collections import defaultdict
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
from fp8train.tools.plan.tracing import TracedStep
from fp8train.tools.verify.sites import regions_of, sites_of

_BOUNDS = ("compute", "memory", "interconnect")
_ELEMENTWISE = "elementwise"
_SMALL_BYTES = 2**16


@dataclass
class KernelTotals:
    """One device's totals for the kernels of one kind in one region of the model."""

    flops: float = 0
    hbm_bytes: float = 0
    seconds: float = 0


@dataclass
class Timing:
    """A step's predicted seconds on one device, and where they go."""

    host_bytes: float  # to and from host memory
    host_seconds: float
    seconds: float = 0
    busy: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_BOUNDS, 0.0))
    parts: dict[tuple[str, str], KernelTotals] = field(
        default_factory=lambda: defaultdict(KernelTotals)
    )
    collective_bytes: dict[str, float] = field(default_factory=lambda: defaultdict(int))

    @property
    def bound(self) -> str:
        """The resource that is busy for longest. A kernel counts for the one that limits it."""
        return max(self.busy, key=self.busy.__getitem__)

    @property
    def traffic_bytes(self) -> float:
        """The bytes that the kernels other than matmuls and attention read and write."""
        return sum(x.hbm_bytes for (_, kind), x in self.parts.items() if kind == _ELEMENTWISE)

    @property
    def waiting(self) -> float:
        """The time in which only collectives run."""
        return max(self.seconds - self.host_seconds - self.busy["compute"] - self.busy["memory"], 0)


def timing_of(step: TracedStep, rates: Rates, host_bytes: float = 0) -> Timing:
    """Predict the step's time. `host_bytes` also cross the host's link, and overlap nothing."""
    timing = Timing(host_bytes, host_bytes and host_bytes / rates.host)
    timer = _Timer(step.placement, rates, (*regions_of(sites_of(step.program)), "head"), timing)
    timing.seconds = timer.run(step.lowered.schedule, 1) + timing.host_seconds
    timing.busy["interconnect"] += timing.host_seconds
    return timing


@dataclass
class _Timer:
    placement: Placement
    rates: Rates
    regions: tuple[str, ...]
    timing: Timing

    def run(self, schedule: Schedule, runs: float, unrolled: float = 1) -> float:
        """Return the seconds of one run of `schedule`, and add `runs` of it to the totals.

        `unrolled` is how many of these runs XLA sees side by side, in one program.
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
                trips = self.placement.trips(node)
                together = trips if node.params.get("unrolled") else 1
                seconds = trips * self.run(max(kernel.bodies, key=_flops), runs * trips, together)
            elif not transfers and not is_free(kernel, self.placement):
                seconds = self._kernel(kernel, runs, kernel_bytes(kernel, self.placement))
            elif moved := relayout(node, self.placement).traffic:
                copying += self._kernel(kernel, runs, moved)
            durations.append((bool(transfers), seconds))
        return copying + overlapped(schedule, durations, self.rates.beside_collectives)

    def _collective(self, transfer: Transfer, node: Node, unrolled: float, seen: set[Any]) -> float:
        """Return a collective's seconds. Those that XLA joins share one latency.

        It joins small ones, and those of weights. Among unrolled layers, it joins the gathers of
        several layers, and no sums of gradients.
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

    def _kernel(self, kernel: Fusion, runs: float, moved: float) -> float:
        """Return the seconds of a kernel that moves so many bytes, and add `runs` to the totals."""
        flops, computing, issuing, kind = 0.0, 0.0, 0.0, _ELEMENTWISE
        for node in kernel.nodes:
            share = self.placement.share(node.split)
            issuing += kernels.instructions(node) * share / self.rates.instructions
            for work in node.work:
                flops += work.flops * share
                computing += work.flops * share / self.rates.flops(work) / kernels.rate(node)
                kind = _kind(work) or kind
        computing, moving = max(computing, issuing), moved / self.rates.memory
        seconds = LAUNCH_SECONDS + max(computing, moving)
        self.timing.busy["compute" if computing > moving else "memory"] += runs * seconds
        totals = self.timing.parts[_region(kernel.root.stack, self.regions), kind]
        totals.flops += runs * flops
        totals.hbm_bytes += runs * moved
        totals.seconds += runs * seconds
        return seconds


def _kind(work: Work) -> str | None:
    if work.unit == "matmul":
        narrow = {"float8": "FP8", "float4": "FP4"}.get(work.dtype.partition("_")[0])
        return f"{narrow or work.dtype} matmul"
    return "attention" if work.unit == "attention" else None


def _flops(schedule: Schedule) -> float:
    return sum(work.flops for k in schedule.kernels for node in k.nodes for work in node.work)


@functools.cache
def _region(stack: str, regions: tuple[str, ...]) -> str:
    """Return the outermost scope of a name stack that is a region of the model, or "other"."""
    return next((name for name in scope_of(stack).split("/") if name in regions), "other")
