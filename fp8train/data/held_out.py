"""Splits each source into what is trained on and what is held out, with no document in both."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from fp8train.data.cache.tokens import Span, TokenCache
from fp8train.data.packing import document_starts

log = logging.getLogger(__name__)

MOST_TOKENS = 2**32  # of a plain text in which copies are looked for

Documents = Callable[[TokenCache], np.ndarray]


class Split(NamedTuple):
    """A source's two parts."""

    train: Span
    held_out: Span
    copies: int = 0  # of held-out documents, which a cut by position would have trained on


def by_position(cache: TokenCache, fraction: float | None, seq_len: int) -> Split:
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
    return Split(Span(cache, 0, cut), Span(cache, cut, tokens))


def without_copies(
    splits: Mapping[str, Split],
    documents: Documents,
    labels: Mapping[str, str],
    but: Collection[str],
) -> dict[str, Split]:
    """The splits, with no source training on a document that any holds out. Those `but` stay."""
    searched = {name: x for name, x in splits.items() if _is_searched(x.train.cache)}
    changing = searched.keys() - set(but)
    if not (changing and any(len(x.held_out) for x in searched.values())):
        return dict(splits)
    chosen = {name: _regrouped(searched[name], documents, labels[name]) for name in changing}
    hashes = np.concatenate(
        [
            _within(x.held_out, documents)["hash"] if chosen.get(name) is None else chosen[name]
            for name, x in searched.items()
            if _is_searched(x.held_out.cache)
        ]
        or [np.zeros(0, np.uint64)]
    )
    own = {
        n: _apart(searched[n], documents, chosen[n], hashes, labels[n]) for n in sorted(changing)
    }
    return {**splits, **own}


def _is_searched(cache: TokenCache) -> bool:
    return bool(cache.manifest.masked) or len(cache) <= MOST_TOKENS


def _within(span: Span, documents: Documents) -> np.ndarray:
    """The documents that have a token in a span which ends where its cache does."""
    table = documents(span.cache)
    return table[table["start"] + table["length"] > span.start]


def _regrouped(split: Split, documents: Documents, label: str) -> np.ndarray | None:
    """The hashes of other documents to hold out, if the end's have copies that cannot just go.

    It takes documents from the end, each with its copies, up to the same count of tokens.
    """
    cache, wanted = split.train.cache, len(split.held_out)
    if split.held_out.cache is not cache or not wanted:
        return None
    table, tail = documents(cache), _within(split.held_out, documents)
    before = table[: len(table) - len(tail)]
    repeated = before["length"][np.isin(before["hash"], tail["hash"])].sum()
    if not repeated or (not cache.manifest.masked and repeated < 0.75 * len(split.train)):
        return None
    hashes, places, groups = np.unique(table["hash"][::-1], return_index=True, return_inverse=True)
    sizes = np.bincount(groups, table["length"][::-1])
    order = np.argsort(places)
    if len(order) == 1:
        log.warning(f"{label} repeats one document, so nothing is held out.", extra={"once": True})
    small = (
        order[sizes[order] <= wanted] if sizes.min() <= wanted else order[[sizes[order].argmin()]]
    )
    enough = int(sizes[small].cumsum().searchsorted(wanted)) + 1
    return hashes[small[: min(enough, len(order) - 1)]]


def _apart(
    split: Split, documents: Documents, chosen: np.ndarray | None, held: np.ndarray, label: str
) -> Split:
    """Hold out the documents with the `chosen` hashes, and train on none with a `held` one."""
    cache, (train, held_out, _) = split.train.cache, split
    table = documents(cache)
    starts, stops = table["start"], table["start"] + table["length"]
    stop = train.stop if chosen is None else len(cache)
    copied = np.isin(table["hash"], held) & (stops <= stop)
    kept = ~copied & (starts < stop)
    if chosen is None and not copied.any():
        return split
    if not kept.any():
        notice = f"all of {label} is also held out, so val_loss says nothing of new data."
        log.warning(notice, extra={"once": True})
        return split
    if chosen is not None:
        own = np.isin(table["hash"], chosen)
        held_out = cache.only(starts[own], stops[own])
    train = cache.only(starts[kept], np.minimum(stops[kept], stop))
    return Split(train, held_out, max(int((copied & (starts < split.train.stop)).sum()), 1))
