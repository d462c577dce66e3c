"""Best-fit packing, worked out from how many parts there are of each length.

The parts go into rows longest first, each into the fullest row that has room, and of those into the
one that got there last. Rows with the same history are handled as one range, so the time and the
result's size depend on a row's length, and not on the number of parts.

Checkpoints depend on the result, so it must never change.
"""

import bisect
import collections
from collections.abc import Iterator, Sequence

import numpy as np

PLACEMENT = np.dtype([(name, "<i8") for name in ("low", "high", "step", "first", "each", "length")])
"""The rows from `low` to `high`, taken upward or downward by `step`, each get `each` parts of one
`length`. Those are consecutive in the order of packing, from `first` on."""


def best_fit(counts: Sequence[int]) -> np.ndarray:
    """Pack `counts[n]` parts of each length n into rows of `len(counts) - 1` tokens.

    >>> placements = best_fit(np.bincount([2, 5, 4, 3, 2], minlength=9))
    >>> [[length for _, length in parts_of(placements, row)] for row in (0, 1)]
    [[5, 3], [4, 2, 2]]
    """
    size, placements, placed, opened = len(counts) - 1, [], 0, 0
    by_room: dict[int, list[range]] = collections.defaultdict(list)  # Each list is a stack.
    rooms: list[int] = []  # the keys of `by_room` that have a row, in order
    for length in map(int, np.flatnonzero(counts)[::-1]):
        left = int(counts[length])
        while left:
            # A row that takes a part is still the fullest with room, for as long as it has room.
            at = bisect.bisect_left(rooms, length)
            room = rooms[at] if at < len(rooms) else size
            each = min(room // length, left)
            if at == len(rooms):
                rows, opened = range(opened, opened + left // each), opened + left // each
            else:
                top = by_room[room].pop()
                rows = top[::-1][: left // each]
                if rest := top[: len(top) - len(rows)]:
                    by_room[room].append(rest)
                if not by_room[room]:
                    del rooms[at]
            low, high = sorted((rows[0], rows[-1]))
            placements.append((low, high, rows.step, placed, each, length))
            placed, left = placed + each * len(rows), left - each * len(rows)
            if not by_room[room := room - each * length]:
                bisect.insort(rooms, room)
            by_room[room].append(rows)
    return np.array(placements, PLACEMENT)


def spread(counts: Sequence[int], fill: int) -> np.ndarray:
    """Pack as `best_fit` does, in rows of `fill` tokens. A longer part gets a row to itself.

    >>> placements = spread(np.bincount([2, 5, 4, 3, 2], minlength=9), 4)
    >>> [[length for _, length in parts_of(placements, row)] for row in range(4)]
    [[5], [4], [3], [2, 2]]
    """
    alone, taken = [], 0
    for length in (n for n in range(len(counts) - 1, fill, -1) if counts[n]):
        alone.append((taken, taken + counts[length] - 1, 1, taken, 1, length))
        taken += counts[length]
    rest = best_fit(counts[: fill + 1])
    for name in ("low", "high", "first"):
        rest[name] += taken
    return np.concatenate([np.array(alone, PLACEMENT), rest])


def parts_of(placements: np.ndarray, row: int) -> Iterator[tuple[int, int]]:
    """Yield each part of a row: its place in the order of packing, and its length."""
    own = placements[(placements["low"] <= row) & (row <= placements["high"])]
    for low, high, step, first, each, length in own.tolist():
        start = first + each * (row - low if step > 0 else high - row)
        yield from ((part, length) for part in range(start, start + each))
