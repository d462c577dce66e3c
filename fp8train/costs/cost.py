"""What a computation costs one device."""

import dataclasses
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_TOTALS = ("flops", "hbm_bytes", "unfused_hbm_bytes")
_TABLES = (
    "flops_by_dtype",
    "matmul_flops",
    "collective_bytes",
    "interconnect_bytes",
    "interconnect_hops",
    "scopes",
)


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The FLOPs, memory traffic, peak memory and communication of a computation on one device.

    `a + b` is the cost of one after the other, and `n * a` that of `n` repeats.
    So the peak memory of a sum is the larger of the two peaks, and all else adds up.

    Attributes:
        flops: two for a multiply-add, and one for each element of any other arithmetic.
        flops_by_dtype: `flops`, by the operands' type.
        matmul_flops: the part of that in matmuls, convolutions and attention.
        hbm_bytes: read from and written to the device's memory, after fusion.
        unfused_hbm_bytes: the same if each operation were a kernel of its own.
        peak_hbm_bytes: the most memory in use at one time, arguments included.
        collective_bytes: by kind, the arrays' size after a gather, or before a scatter or a sum.
        interconnect_bytes: by mesh axis, what the device sends, in ring algorithms.
        interconnect_hops: by mesh axis, the latency: how many sends must follow one another.
        uncosted: primitives with no rule, and `while` if it has no trip count.
        scopes: the cost of each named scope, without the scopes inside it.
        listing: the jaxpr as text, with each equation's cost. Sums and multiples have none.

    >>> step = Cost(flops=10, hbm_bytes=4, peak_hbm_bytes=8)
    >>> run = 3 * step + Cost(flops=1, peak_hbm_bytes=2)
    >>> run.flops, run.hbm_bytes, run.peak_hbm_bytes
    (31, 12, 8)
    """

    flops: float = 0
    flops_by_dtype: Mapping[str, float] = field(default_factory=dict)
    matmul_flops: Mapping[str, float] = field(default_factory=dict)
    hbm_bytes: float = 0
    unfused_hbm_bytes: float = 0
    peak_hbm_bytes: float = 0
    collective_bytes: Mapping[str, float] = field(default_factory=dict)
    interconnect_bytes: Mapping[str, float] = field(default_factory=dict)
    interconnect_hops: Mapping[str, float] = field(default_factory=dict)
    uncosted: frozenset[str] = frozenset()
    scopes: Mapping[str, "Cost"] = field(default_factory=dict, repr=False, compare=False)
    listing: str = field(default="", repr=False, compare=False)

    def __add__(self, other: "Cost") -> "Cost":
        if not isinstance(other, Cost):
            return NotImplemented
        sums: dict[str, Any] = {n: getattr(self, n) + getattr(other, n) for n in _TOTALS}
        for name in _TABLES:
            ours, theirs = getattr(self, name), getattr(other, name)
            sums[name] = {**ours, **{k: ours[k] + x if k in ours else x for k, x in theirs.items()}}
        peak = max(self.peak_hbm_bytes, other.peak_hbm_bytes)
        return Cost(**sums, peak_hbm_bytes=peak, uncosted=self.uncosted | other.uncosted)

    def __radd__(self, other: int) -> "Cost":
        """Accept 0 on the left, so that `sum` works on costs."""
        return self if other == 0 else NotImplemented

    def __mul__(self, count: float) -> "Cost":
        if not isinstance(count, numbers.Real):
            return NotImplemented
        if not count >= 0:
            raise ValueError(f"a cost cannot be repeated {count} times.")
        scaled: dict[str, Any] = {name: getattr(self, name) * count for name in _TOTALS}
        for name in _TABLES:
            scaled[name] = {key: x * count for key, x in getattr(self, name).items()}
        return dataclasses.replace(self, **scaled, listing="")

    __rmul__ = __mul__

    def by_scope(self, depth: int | None = None) -> dict[str, "Cost"]:
        """Split this cost into parts, grouped by their first `depth` named scopes.

        What lies in no scope is under "". A part's peak is the most that is in use while it runs.
        """
        parts: dict[str, Cost] = {}
        for path, cost in self.scopes.items():
            prefix = "/".join(path.split("/")[:depth])
            parts[prefix] = parts.get(prefix, Cost()) + cost
        return parts
