"""Predicts a step's time from the order in which XLA has scheduled its kernels and collectives."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fp8train.config.hardware import Hardware
from fp8train.costs.graph import Work
from fp8train.costs.placement import Transfer
from fp8train.costs.rates import LAUNCH_SECONDS, OWN_RATE, Rates
from fp8train.errors import UsageError
from fp8train.tools.verify.groups import axes_spanned
from fp8train.tools.verify.hlo import Instruction, walk
from fp8train.tools.verify.machine_code import MachineCode
from fp8train.tools.verify.traffic import host_bytes, moved_bytes

_TYPES = {"f4": "float4", "f8": "float8", "f3": "float32"}


def predict(
    entry: list[Instruction], code: MachineCode, rates: Rates, mesh: Mapping[str, int], tokens: int
) -> dict[str, Any]:
    """Time a step that takes so many `tokens`, and return the "schedule" of `verify`'s report."""
    clock = _Clock(code, rates, mesh)
    step = clock.run(entry)
    return {
        "step_seconds": step.seconds,
        "tokens_per_second": tokens / step.seconds,
        "exposed_seconds": step.exposed,
        "kernel_seconds": dict(clock.kernels.most_common()),
        "bare_collective_share": clock.bare_bytes / (clock.collective_bytes or 1),
    }


def unpredictable(entry: list[Instruction], card: Hardware) -> str | None:
    """Say why this schedule cannot be timed on the card, if it cannot."""
    try:
        card.check_plannable()
    except UsageError as error:
        return str(error)
    for op in (op for op in walk(entry) if op.runs):
        if op.opcode == "while" and op.trips and "known_trip_count" not in op.attributes:
            return f"a loop has no fixed count of trips ({op.scope or op.name})."
        if not card.host_bytes_per_second and host_bytes(op):
            return f"the file of {card.name} gives no hardware.host_bytes_per_second. Add it."
    return None


@dataclass
class _Streams:
    """A device's two streams: one runs kernels, and one runs collectives, one after another."""

    share: float  # of its rate, that a kernel has beside a collective
    seconds: float = 0.0  # so far
    exposed: float = 0.0  # so far, with only a collective running
    busy_until: float = 0.0  # when the last collective ends
    ends: dict[str, float] = field(default_factory=dict)

    def compute(self, seconds: float) -> None:
        """Run a kernel that would take so long alone."""
        beside = min(max(self.busy_until - self.seconds, 0), seconds / self.share)
        self.seconds += seconds + beside * (1 - self.share)

    def start(self, collective: str, seconds: float) -> None:
        self.ends[collective] = self.busy_until = max(self.busy_until, self.seconds) + seconds

    def wait(self, collective: str | None = None) -> None:
        """Wait for that collective, if it has been started; or with None, for all."""
        end = self.busy_until if collective is None else self.ends.get(collective, 0)
        self.exposed += max(end - self.seconds, 0)
        self.seconds = max(end, self.seconds)


@dataclass
class _Clock:
    code: MachineCode
    rates: Rates
    mesh: Mapping[str, int]
    kernels: Any = field(default_factory=Counter)  # seconds by kind, each when alone
    collective_bytes: int = 0
    bare_bytes: int = 0  # with no matmul, kernel of ours or loop between their start and their end

    def run(self, body: list[Instruction]) -> _Streams:
        """Time one run of a computation. A collective overlaps only what lies inside its span."""
        streams, bare = _Streams(self.rates.beside_collectives), {}
        for op in body:
            inner = [x for some in op.bodies for x in some if x.launched]
            wrapped = inner if op.opcode == "async-start" else [op]
            if started := [x for x in wrapped if x.collective]:
                streams.start(op.name, sum(map(self._collective, started)))
                bare[op.name] = op.runs * sum(x.bytes for own in started for x in own.payload)
                self.collective_bytes += bare[op.name]
                if not op.opcode.endswith("-start") or '"is_sync":true' in op.attributes:
                    streams.wait(op.name)
                    self.bare_bytes += bare.pop(op.name)
            elif op.opcode.endswith("-done"):
                streams.wait(op.arguments[0])
                self.bare_bytes += bare.pop(op.arguments[0], 0)
            elif inner and op.trips:  # a loop or a call; or of a conditional, the slowest branch
                trip = max(map(self.run, op.bodies), key=lambda own: own.seconds)
                if any(x.collective for x in walk(inner)):
                    streams.wait()  # Its own collectives need their stream.
                streams.compute(op.trips * trip.seconds)
                streams.exposed += op.trips * trip.exposed
                bare.clear()
            elif not inner:
                streams.compute(self._kernel(op))
                if op.target or any(x.target for x in op.fused):
                    bare.clear()
        streams.wait()
        return streams

    def _collective(self, op: Instruction) -> float:
        axes = tuple(axes_spanned(op.attributes, self.mesh))
        payload = sum(array.bytes for array in op.payload)
        return self.rates.seconds(Transfer(str(op.collective), axes, payload), self.mesh)

    def _kernel(self, op: Instruction) -> float:
        """Return a kernel's seconds: the longest of its arithmetic, its traffic and its issuing."""
        moved, kind, seconds = moved_bytes(op) / max(op.runs, 1), "elementwise", [0.0]
        for matmul in (x for x in (op, *op.fused) if x.is_matmul and x.runs):
            unit = "attention" if matmul.is_attention else "matmul"
            work = Work(dtype=_TYPES.get(matmul.operands[0].dtype[:2], "bfloat16"), unit=unit)
            rate = self.rates.flops(work) * (self.code.rate(op) if op.is_ours else 1)
            rate *= OWN_RATE if op.is_triton else 1  # No warps of its own fetch its tiles.
            seconds.append(matmul.flops / matmul.runs / rate)
            kind = "attention" if matmul.is_attention else f"{matmul.operands[0].dtype} matmul"
        if not (moved or max(seconds)):
            return 0
        if op.is_ours:
            seconds.append(self.code.instructions(op) / self.rates.instructions)
        if crossing := host_bytes(op):  # It is given no overlap.
            seconds.append(crossing / self.rates.host)
            kind = "host transfers"
        total = LAUNCH_SECONDS + max(moved / self.rates.memory, *seconds)
        self.kernels[kind] += op.runs * total
        return total
