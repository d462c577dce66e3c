"""Lists a token cache's documents, each with a hash by which copies are found."""

from collections.abc import Iterator

import numpy as np

from fp8train.data import flags
from fp8train.data.cache.tokens import TokenCache
from fp8train.files import keep_if_possible

DOCUMENT = np.dtype([("start", "<i8"), ("length", "<i8"), ("hash", "<u8"), ("prompted", "?")])
"""A row of that list. A `prompted` document is scored only in part, as a conversation is."""

_SCAN_TOKENS = 2**17  # so that the work stays in a core's cache
_BLOCK = 2**17  # documents


def documents_of(cache: TokenCache, end: int | None) -> Iterator[np.ndarray]:
    """Yield the `DOCUMENT`s in blocks. Each ends at the token `end`; with None, flags part them."""
    path = cache.folder / "packing" / f"{cache.manifest.digest[:16]}.documents"
    if not path.exists():
        keep_if_possible(path, (table.tobytes() for table in _scan(cache, end)))
    if not path.exists():
        yield from _scan(cache, end)
        return
    with path.open("rb") as file:
        while len(table := np.fromfile(file, DOCUMENT, _BLOCK)):
            yield table


def _scan(cache: TokenCache, end: int | None) -> Iterator[np.ndarray]:
    """Find the documents. A hash is a sum over tokens, so it can be added up in stretches."""
    unended, opens = np.zeros(0, DOCUMENT), True
    for at, entries in cache.scan(_SCAN_TOKENS):
        firsts = entries & flags.FIRST > 0 if end is None else np.append(opens, entries[:-1] == end)
        opens, bounds = entries[-1] == end, np.append(0, np.flatnonzero(firsts[1:]) + 1)
        table, goes_on = np.zeros(len(bounds), DOCUMENT), len(unended) and not firsts[0]
        table["start"], table["length"] = at + bounds, np.diff(bounds, append=len(entries))
        if goes_on:
            table["start"][:1] = unended["start"]
        places = np.arange(at, at + len(entries)) - np.repeat(table["start"], table["length"])
        table["hash"] = np.add.reduceat(_mixed(places << 32 | entries & flags.ID), bounds)
        table["prompted"] = np.logical_or.reduceat((entries & flags.UNSCORED > 0) & ~firsts, bounds)
        for name in ("length", "hash", "prompted") if goes_on else ():
            table[name][:1] += unended[name]
        yield table[:-1] if goes_on else np.concatenate([unended, table[:-1]])
        unended = table[-1:]
    yield unended


def _mixed(numbers: np.ndarray) -> np.ndarray:
    x = numbers.view(np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        x *= np.uint64(multiplier)
        x ^= x >> np.uint64(32)
    return x
