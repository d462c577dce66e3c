"""Decides which source gives each row of a batch, and which of its rows that is."""

from collections.abc import Mapping

from fp8train.data.dataset import Fork, Position
from fp8train.data.shuffle import shuffled


def draw(
    shares: Mapping[str, float], position: Position, count: int, fork: Fork, each: int = 1
) -> tuple[list[tuple[str, int]], Position]:
    """Make `count` draws of `each` rows. Returns each one's source and turn, and the position.

    >>> draw({"a": 2 / 3, "b": 1 / 3}, {"a": 0, "b": 0}, 3, Fork())
    ([('a', 0), ('b', 0), ('a', 1)], {'a': 2, 'b': 1})
    """
    given, draws = dict(position), []

    def lead(name: str) -> float:
        return (given[name] - fork.mixed_from.get(name, 0) + each / 2) / shares[name]

    for _ in range(count):
        name = min(shares, key=lead)  # The one that is furthest behind its share.
        draws.append((name, given[name] // each))
        given[name] += each
    return draws, given


def row_at(name: str, turn: int, rows: int, seed: int, fork: Fork) -> int:
    """Return which of its `rows` a source gives at this turn. Each epoch has its own order."""
    epoch, index = divmod(turn, rows)
    return shuffled(index, rows, f"{seed}/{fork.shuffled_as.get(name, name)}/{epoch}")
