"""Predicts how collectives overlap with kernels, before XLA has scheduled them."""

import collections
import heapq
from collections.abc import Sequence

from fp8train.costs.fusion import Schedule


def overlapped(
    schedule: Schedule, durations: Sequence[tuple[bool, float]], share: float = 1
) -> float:
    """Return a schedule's seconds when compute and collectives run on two streams.

    `durations` say whether each kernel is a collective. Beside one, a kernel has that `share` of
    its rate. Collectives start in the program's order. Of the kernels that are ready, that one
    starts for which the longest chain of collectives waits. Nothing overlaps across a loop's trips.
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
    chain: dict[int, float] = {}
    for at, (collective, seconds) in reversed(list(enumerate(durations))):
        chain[at] = collective * seconds + max((chain[x] for x in followers[at]), default=0)

    ready: dict[bool, list[tuple[float, int]]] = {False: [], True: []}
    running: dict[bool, tuple[float, int]] = {}  # on each stream: the seconds left, and of what
    now, freed = 0.0, [at for at, count in enumerate(waits) if not count]
    while True:
        for at in freed:
            collective = durations[at][0]
            heapq.heappush(ready[collective], (0 if collective else -chain[at], at))
        for stream, queue in ready.items():
            if queue and stream not in running:
                at = heapq.heappop(queue)[1]
                running[stream] = durations[at][1], at
        if not running:
            return now
        pace = {True: 1, False: share if True in running else 1}
        passed, first = min((left / pace[stream], stream) for stream, (left, _) in running.items())
        now, (_, done) = now + passed, running.pop(first)
        running = {x: (left - passed * pace[x], at) for x, (left, at) in running.items()}
        for at in followers[done]:
            waits[at] -= 1
        freed = [at for at in followers[done] if not waits[at]]
