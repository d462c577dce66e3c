"""Lists each source's documents, and holds some out, so that none is also trained on."""

import collections
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fp8train.data import flags
from fp8train.data.cache.tokens import Span, TokenCache
from fp8train.data.packing import document_starts
from fp8train.data.readers.data_file import key_of
from fp8train.errors import warn
from fp8train.files import keep_if_possible, read_object

DOCUMENT = np.dtype([("start", "<i8"), ("length", "<i8"), ("hash", "<u8"), ("prompted", "?")])
"""Copies of a document share a `hash`. One that is `prompted`, as a chat is, is scored in part."""

_SCAN_TOKENS = 2**17  # so that the work stays in a core's cache
_BLOCK = 2**17  # documents
MOST_TOKENS = 2**32  # of a plain text in which copies are looked for
_STORED_FROM = 10**5  # documents. Fewer are compared at each start.

DocumentLister = Callable[[TokenCache], Iterable[np.ndarray]]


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


class HeldOutSplit(NamedTuple):
    """What a source trains on, and what it holds out."""

    train: Span
    held_out: Span
    copies: int = 0  # of held-out documents, which a plain cut would have trained on


def by_position(cache: TokenCache, fraction: float | None, seq_len: int) -> HeldOutSplit:
    """Hold out the cache's end. No conversation is split, and one at least is kept."""
    tokens = len(cache)
    if fraction is None:
        tail = max(tokens // 100, seq_len + 1)
        tail = min(tail, max(tokens // 10, 1)) if cache.manifest.masked else tail
    else:
        tail = max(round(tokens * fraction), 2) if fraction else 0
    cut = max(tokens - tail, 0)
    if tail and cache.manifest.masked:
        # The last start up to the cut, unless it is the first document's; or else the next.
        before = document_starts(Span(cache, 1, max(cut + 1, 1)), backward=True)
        after = document_starts(Span(cache, cut + 1, tokens))
        last = next((starts[-1] for starts in before if len(starts)), None)
        cut = int(last or next((starts[0] for starts in after if len(starts)), tokens))
    return HeldOutSplit(Span(cache, 0, cut), Span(cache, cut, tokens))


def without_copies(
    splits: Mapping[str, HeldOutSplit],
    documents: DocumentLister,
    labels: Mapping[str, str],
    but: Collection[str],
) -> dict[str, HeldOutSplit]:
    """Change the splits so that none trains on a held-out document, except those in `but`."""
    searched = {name: x for name, x in splits.items() if _is_searched(x.train.cache)}
    changing = searched.keys() - set(but)
    if not (changing and any(len(x.held_out) for x in searched.values())):
        return dict(splits)
    spans = [
        [x.cache.manifest.digest, x.start, x.stop]
        for own in searched.values()
        for x in (own.train, own.held_out)
    ]
    caches = [split.train.cache for split in searched.values()]
    path = caches[0].folder / "packing" / f"{key_of(spans, list(searched), sorted(changing))}.split"
    if not (found := read_object(path)):
        chosen = {name: _regrouped(searched[name], documents, labels[name]) for name in changing}
        hashes = [
            _within(x.held_out, documents)["hash"] if chosen.get(name) is None else chosen[name]
            for name, x in searched.items()
            if _is_searched(x.held_out.cache)
        ]
        held = np.unique(np.concatenate([np.zeros(0, np.uint64), *hashes]))
        found = {n: _apart(searched[n], documents, chosen[n], held, labels[n]) for n in changing}
        if sum(cache.manifest.documents for cache in caches) >= _STORED_FROM:
            keep_if_possible(path, [json.dumps(found).encode()])
    result = dict(splits)
    for name, change in found.items():
        only = splits[name].train.cache.only
        parts = {key: only(np.array(x, int)) for key, x in change.items() if key != "copies"}
        result[name] = splits[name]._replace(**change | parts)
    return result


def _is_searched(cache: TokenCache) -> bool:
    return bool(cache.manifest.masked) or len(cache) <= MOST_TOKENS


def _within(span: Span, documents: DocumentLister) -> np.ndarray:
    """List the documents that reach into a span at the end of its cache."""
    return np.concatenate([x[x["start"] + x["length"] > span.start] for x in documents(span.cache)])


def _among(table: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Mark the documents that have one of these hashes, which must be sorted."""
    return hashes.searchsorted(table["hash"]) < hashes.searchsorted(table["hash"], "right")


def _regrouped(split: HeldOutSplit, documents: DocumentLister, label: str) -> np.ndarray | None:
    """Choose other documents to hold out, if dropping the copies would lose too much.

    It takes documents from the end, each with its copies, up to the same count of tokens, and
    returns their hashes. None means that the end can stay held out.
    """
    cache, wanted = split.train.cache, len(split.held_out)
    if split.held_out.cache is not cache or not wanted:
        return None
    tail = _within(split.held_out, documents)
    ends, first = np.unique(tail["hash"]), tail["start"][0]
    repeated = sum(
        x["length"][_among(x, ends) & (x["start"] < first)].sum() for x in documents(cache)
    )
    if not repeated or (not cache.manifest.masked and repeated < 0.75 * len(split.train)):
        return None
    table = np.concatenate(list(documents(cache)))
    hashes, places, groups = np.unique(table["hash"][::-1], return_index=True, return_inverse=True)
    sizes = np.bincount(groups, table["length"][::-1])
    order = np.argsort(places)
    if len(order) == 1:
        warn(f"{label} repeats one document, so nothing is held out.", once=True)
    if not len(small := order[sizes[order] <= wanted]):
        small = order[[sizes[order].argmin()]]
    enough = int(sizes[small].cumsum().searchsorted(wanted)) + 1
    return np.sort(hashes[small[: min(enough, len(order) - 1)]])


def _apart(
    split: HeldOutSplit,
    documents: DocumentLister,
    chosen: np.ndarray | None,
    held: np.ndarray,
    label: str,
) -> dict[str, Any]:
    """Work out the split that holds out the `chosen` hashes, and trains on no `held` one.

    Returns the edges of each changed span's stretches, and the number of copies; or {}.
    """
    cache, train = split.train.cache, split.train
    stop, copies = train.stop if chosen is None else len(cache), 0
    edges: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for table in documents(cache):
        starts, stops = table["start"], table["start"] + table["length"]
        copied = _among(table, held) & (stops <= stop)
        kept = ~copied & (starts < stop)
        copies += int((copied & (starts < train.stop)).sum())
        # An edge at which two stretches touch is none.
        edges["train"].append(np.setxor1d(starts[kept], np.minimum(stops[kept], stop)))
        if chosen is not None:
            own = _among(table, chosen)
            edges["held_out"].append(np.setxor1d(starts[own], stops[own]))
    if chosen is None and not copies:
        return {}
    if not any(map(len, edges["train"])):
        notice = f"all of {label} is also held out, so val_loss says nothing of new data."
        warn(notice, once=True)
        return {}
    spans = {key: np.concatenate(some).tolist() for key, some in edges.items()}
    return spans | {"copies": max(copies, 1)}
