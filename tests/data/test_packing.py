"""Stored packing against best fit done one part at a time, as commit 82cefe9 defined it."""

import itertools
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8train.data import flags, packing
from fp8train.data.best_fit import best_fit, parts_of
from tests.data.helpers import corpus_of, write_lines


def one_at_a_time(parts, size):
    """Longest first, each into the fullest row with room; of those, the one that changed last."""
    rows, changed = [], {}
    for time, part in enumerate(sorted(parts, key=len, reverse=True)):
        used = [sum(map(len, row)) for row in rows]
        fitting = [n for n in range(len(rows)) if used[n] + len(part) <= size]
        chosen = max(fitting, key=lambda n: (used[n], changed[n]), default=len(rows))
        rows += [[]] * (chosen == len(rows))
        rows[chosen], changed[chosen] = [*rows[chosen], part], time
    return rows


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 24), st.integers(1, 12)), max_size=10))
def test_ranges_of_rows_pack_as_single_rows_do(groups):
    lengths = sorted((length for length, count in groups for _ in range(count)), reverse=True)
    wanted = one_at_a_time([[n] * length for n, length in enumerate(lengths)], 24)
    placements = best_fit(np.bincount(np.array(lengths, int), minlength=25))
    found = [list(parts_of(placements, row)) for row in range(len(wanted) + 1)]
    assert found == [*([(part[0], len(part)) for part in row] for row in wanted), []]


def test_the_placements_do_not_grow_with_the_corpus():
    counts = np.append(0, np.random.default_rng(0).integers(1, 10**7, 1024))
    placements = best_fit(counts)
    rows = placements["high"] - placements["low"] + 1
    assert (rows * placements["each"]).sum() == counts.sum() and len(placements) < 10 * 1024


def test_rows_of_a_cache_whatever_the_stretches_that_it_is_read_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(packing, "_SCAN_TOKENS", 37)
    monkeypatch.setattr(packing, "_SORTED_PARTS", 11)
    rng = np.random.default_rng(0)
    documents = [rng.integers(255, size=size).tolist() for size in rng.integers(1, 60, 120)]
    write_lines("a.jsonl", [{"input_ids": ids} for ids in documents])
    parts = [ids[at : at + 17] for ids in documents for at in range(0, len(ids) - 1, 16)]
    wanted = [list(itertools.chain(*row)) for row in one_at_a_time(parts, 17)]
    for _ in range(2):  # The second finds its packing cut short.
        rows = corpus_of(16, path="a.jsonl", pack=True, val_fraction=0).parts["data"].train_rows
        found = [rows[n][rows[n] & flags.EMPTY == 0] & flags.ID for n in range(rows.count)]
        assert [row.tolist() for row in found] == wanted
        for path in Path("cache").rglob("*.rows"):
            path.write_bytes(path.read_bytes()[:-48])
