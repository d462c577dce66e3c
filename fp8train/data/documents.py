"""Where a token cache's documents lie, and which of them are the same."""

import contextlib

import numpy as np

from fp8train.data import flags
from fp8train.data.cache.tokens import TokenCache
from fp8train.files import keep_if_possible

DOCUMENT = np.dtype([("start", "<i8"), ("length", "<i8"), ("hash", "<u8"), ("prompted", "?")])
"""One that is `prompted` is scored only in part, as a conversation is."""

_SCAN_TOKENS = 2**17  # so that the work stays in a core's cache


def documents_of(cache: TokenCache, end: int | None) -> np.ndarray:
    """The table of `DOCUMENT`s. They end at the token `end`; or with None, the cache has flags."""
    path = cache.folder / "packing" / f"{cache.manifest.digest[:16]}.documents"
    with contextlib.suppress(OSError):
        if (table := np.fromfile(path, DOCUMENT))["length"].sum() == len(cache):
            return table
    table = _scan(cache, end)
    keep_if_possible(path, table.tobytes())
    return table


def _scan(cache: TokenCache, end: int | None) -> np.ndarray:
    """A document's hash is a sum over its tokens, so each stretch of them adds its share."""
    shares, last, opens = [], 0, True
    for at in range(0, len(cache), _SCAN_TOKENS):
        entries = cache.read(at, min(at + _SCAN_TOKENS, len(cache)))
        firsts = entries & flags.FIRST > 0 if end is None else np.append(opens, entries[:-1] == end)
        opens, bounds = entries[-1] == end, np.append(0, np.flatnonzero(firsts[1:]) + 1)
        share = np.zeros(len(bounds), DOCUMENT)
        share["start"], share["length"] = at + bounds, np.diff(bounds, append=len(entries))
        share["start"][0] = at if firsts[0] else last
        last = share["start"][-1]
        places = at + np.arange(len(entries)) - np.repeat(share["start"], share["length"])
        share["hash"] = np.add.reduceat(_mixed(places << 32 | entries & flags.ID), bounds)
        share["prompted"] = np.logical_or.reduceat((entries & flags.UNSCORED > 0) & ~firsts, bounds)
        shares.append(share)
    every = np.concatenate(shares)
    heads = np.flatnonzero(np.diff(every["start"], prepend=-1))
    table = every[heads]
    for name, join in (("length", np.add), ("hash", np.add), ("prompted", np.logical_or)):
        table[name] = join.reduceat(every[name], heads)
    return table


def _mixed(numbers: np.ndarray) -> np.ndarray:
    x = numbers.view(np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        x *= np.uint64(multiplier)
        x ^= x >> np.uint64(32)
    return x
