"""The memory in use while each kernel runs."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fp8train.costs.fusion import Fusion, Schedule
from fp8train.costs.graph import Value
from fp8train.costs.placement import Placement
from fp8train.costs.primitives import COLLECTIVES

Homes = Mapping[Value, Value | None]
"""The results that are written to the caller's memory.

Each maps to the input that it overwrites, or to None if it lies beside the inputs.
"""

# Along an axis of which a device holds one entry, or that has one device, these do nothing.
_MAYBE_RENAMES = frozenset(["reshard", "broadcast_in_dim", "reduce_sum", *COLLECTIVES])


@dataclass(eq=False)
class Buffer:
    """A block of device memory, which is freed when no value holds it any more."""

    value: Value  # the latest to be written to it
    bytes: float
    holders: int = 0


def is_free(kernel: Fusion, placement: Placement) -> bool:
    """Whether the kernel only gives its operand another name."""
    node = kernel.root
    if node.name not in _MAYBE_RENAMES or len(kernel.nodes) > 1 or placement.transfers(node):
        return node.name == "barrier"
    before, after = (
        [(placement.bytes(x), x.dtype) for x in xs] for xs in (node.inputs, node.outputs)
    )
    return len(before) == 1 and before == after


def homes_of(kernel: Fusion, body: Schedule) -> Homes:
    """Return the `Homes` of a body's results: the buffers that its loop or `cond` returns."""
    homes: dict[Value, Value | None] = dict.fromkeys(body.outputs)
    if kernel.root.name == "loop":
        params = kernel.root.params
        homes.update(zip(body.outputs[: params["carry"]], body.inputs[params["consts"] :]))  # noqa: B905
    return homes


def occupancy(
    schedule: Schedule, placement: Placement, homes: Homes
) -> Iterator[tuple[Fusion, float, set[Buffer]]]:
    """Yield each kernel, the bytes in use beside the schedule's inputs, and the live buffers.

    The set changes as the iteration goes on. What a kernel's bodies use is not in it.
    """
    last = {x: at for at, k in enumerate(schedule.kernels) for x in (*k.writes, *k.reads)}
    last |= dict.fromkeys(schedule.outputs, len(schedule.kernels))
    ending = collections.defaultdict(list)
    for value, at in last.items():
        ending[at].append(value)

    def vacant(home: Value | None, kernel: Fusion, at: int) -> bool:
        return home is None or last.get(home, -1) < at + (home in kernel.overwritable)

    held: dict[Value, Buffer] = {}
    live: set[Buffer] = set()
    total = 0.0
    for at, kernel in enumerate(schedule.kernels):
        free = is_free(kernel, placement)
        dying = [held[x] for x in kernel.overwritable if x in held and last[x] == at]
        spare = [buffer for buffer in dying if buffer.holders == 1]
        before = total
        for value in kernel.writes:
            size = placement.bytes(value)
            if free:
                buffer = held.get(next(iter(kernel.reads)))
            elif value in homes and vacant(homes[value], kernel, at):
                buffer = None
            elif buffer := next((x for x in spare if x.bytes == size), None):
                spare.remove(buffer)
                buffer.value = value
            else:
                live.add(buffer := Buffer(value, size))
                total += size
            if buffer:
                buffer.holders += 1
                held[value] = buffer
        reused = 0.0
        if kernel.root.params.get("unrolled"):  # A trip's results take the room of earlier inputs.
            done = {held[x] for x in kernel.reads if x in held and last[x] == at}
            reused = min(total - before, sum(x.bytes for x in done if x.holders == 1))
        yield kernel, total - reused, live
        for value in ending[at]:
            if buffer := held.pop(value, None):
                buffer.holders -= 1
                if not buffer.holders:
                    live.remove(buffer)
                    total -= buffer.bytes
