"""Finds a good candidate among too many to cost, by moving along one setting at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from fp8train.tools.plan.space import REMATS, Candidate

EXHAUSTIVE_UP_TO = 600  # candidates

_ACCUMULATE, _MODEL, _REPLICA, _CONTEXT, _EXPERT, _REMAT = range(6)

Key = Callable[[Candidate], tuple[bool, float]]
"""Says whether a candidate is too large, and then gives its memory, or else its time."""


def least(candidates: Sequence[Candidate], key: Key) -> Candidate:
    """Return the candidate with the least key. Of very many, it returns a local minimum.

    Each size of the "expert" axis and each remat policy takes a trace, so those two settings are
    walked only once. At each of their values, the others move for as long as that helps.
    """
    if len(candidates) <= EXHAUSTIVE_UP_TO:
        return min(candidates, key=key)
    key = functools.cache(key)

    def settled(x: Candidate) -> Candidate:
        group = [y for y in candidates if _place(y)[_EXPERT:] == _place(x)[_EXPERT:]]
        while (best := min([x, *_neighbours(x, group, key(x)[0])], key=key)) != x:
            x = best
        return x

    best = settled(_start(candidates))
    for setting in (_EXPERT, _REMAT):
        first = best
        for sign in (1, -1):
            while (x := _next(best, candidates, setting, sign)) and key(x := settled(x)) < key(
                best
            ):
                best = x
            if best != first:
                break
    return best


def _start(candidates: Sequence[Candidate]) -> Candidate:
    """Choose one that is likely to fit: most remat, many microbatches, a middle "expert" axis."""
    sizes = sorted({x.shape.expert for x in candidates})
    spread = sizes[len(sizes) // 2]
    own = (x for x in candidates if x.shape.expert == spread)
    return min(
        own, key=lambda x: (-_place(x)[_REMAT], x.shape.model, x.shape.replica, -x.accumulate)
    )


def _neighbours(x: Candidate, among: Sequence[Candidate], too_large: bool) -> Iterator[Candidate]:
    yield from (y for y in among if _place(y) == _place(x))  # under other rules
    along_axes = itertools.product((_MODEL, _REPLICA, _CONTEXT), (1, -1))
    steps = [(_ACCUMULATE, 1 if too_large else -1), *along_axes]
    yield from filter(None, (_next(x, among, *step) for step in steps))


def _next(x: Candidate, among: Sequence[Candidate], setting: int, sign: int) -> Candidate | None:
    """Return the most similar candidate that has the next value of a setting, up or down."""

    def distance(y: Candidate) -> tuple[float, float, bool]:
        apart = [abs(a - b) for a, b in zip(_place(x), _place(y), strict=True)]
        return apart[setting], sum(apart), y.rules != x.rules

    beyond = (y for y in among if sign * (_place(y)[setting] - _place(x)[setting]) > 0)
    return min(beyond, key=distance, default=None)


def _place(x: Candidate) -> tuple[float, ...]:
    sizes = (x.accumulate, x.shape.model, x.shape.replica, x.shape.context, x.shape.expert)
    return *map(math.log2, sizes), REMATS.index(x.remat)
