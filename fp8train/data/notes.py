"""Counts and names what reading passes over, so that the user is told once, with a count."""

from collections.abc import Iterable
from typing import Any

from fp8train.errors import printable, warn

_SHOWN = 5


class Notes:
    """Counts each thing that has happened, and keeps its first `most` places.

    In a phrase, # stands for the count, and (s) for a plural's ending.

    >>> notes = Notes()
    >>> for name in "ab":
    ...     notes.add("skipped # binary file(s)", name)
    >>> notes.lines()
    ['skipped 2 binary files: a; b']
    """

    def __init__(self, entries: Iterable[dict[str, Any]] = (), most: int = 100) -> None:
        self._entries: dict[str, dict[str, Any]] = {}
        self._most = most
        self.extend(entries)

    def add(self, phrase: str, *places: str, count: int = 1) -> None:
        entry = self._entries.setdefault(phrase, {"phrase": phrase, "count": 0, "where": []})
        entry["count"] += count
        entry["where"] += places[: self._most - len(entry["where"])]

    def extend(self, entries: Iterable[dict[str, Any]]) -> None:
        """Add the `entries` of other notes."""
        for entry in entries:
            self.add(entry["phrase"], *entry["where"], count=entry["count"])

    def count(self, phrase: str) -> int:
        return self._entries.get(phrase, {"count": 0})["count"]

    def entries(self) -> list[dict[str, Any]]:
        """Return the notes as plain values, to be stored."""
        return list(self._entries.values())

    def described(self) -> list[dict[str, Any]]:
        """Return each note's `note`, `count` and `where`, for `prepare --json`."""
        return [
            {"note": _sentence(x["phrase"], x["count"]), "count": x["count"], "where": x["where"]}
            for x in self.entries()
        ]

    def lines(self) -> list[str]:
        def line(note: str, count: int, where: list[str]) -> str:
            shown = where[:_SHOWN]
            more = [f"and {count - len(shown):,} more"] * (count > len(shown))
            return f"{note}: {'; '.join(shown + more)}"

        return [printable(line(**note)) for note in self.described()]

    def tell(self) -> None:
        """Log each note as a notice."""
        for line in self.lines():
            warn(line, once=True)


def _sentence(phrase: str, count: int) -> str:
    return phrase.replace("#", f"{count:,}", 1).replace("(s)", "s" * (count != 1))
