"""`plan`'s walk among more candidates than it can cost."""

import math

import pytest

from fp8train.tools.plan.descent import least
from fp8train.tools.plan.request import read_request

REMAT_SHARE = {"none": 8, "dots": 3, "full": 1}


@pytest.mark.parametrize(("spread", "room"), [(2, 1), (16, 2), (256, 13)])
def test_it_finds_the_best_of_thousands_and_costs_few(spread, room):
    overrides = ["model=deepseek_v3", "batch_size=4096", "seq_len=4096"]
    candidates = read_request(overrides, 1024, None).space.candidates(1024)
    asked = []

    def key(x):
        asked.append(x)
        size = REMAT_SHARE[x.remat] * 4 / x.accumulate + 99 * (x.rules != "fsdp_tp")
        seconds = abs(math.log2(x.shape.expert / spread)) + 9 * x.shape.model + x.shape.replica
        seconds += x.accumulate + 0.5 / REMAT_SHARE[x.remat]
        return size > room, size if size > room else seconds

    found = least(candidates, key)
    assert len(asked) < 100 and len(candidates) > 4000
    assert found == min(candidates, key=key)
