"""The settings of RoPE, the rotary position embedding."""

import math
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from fp8train.config.parse import Count, Positive
from fp8train.errors import UsageError

SCALINGS = {
    "llama3": (("low_freq_factor", "high_freq_factor", "original_context"), ()),
    "linear": ((), ()),
    "yarn": (("original_context",), ("beta_fast", "beta_slow", "attention_factor", "truncate")),
}
"""Beside `factor`, the keys that each kind of scaling needs, and those that it may have."""


@dataclass(frozen=True)
class RopeScaling:
    """Stretches the context by `factor`. All but "linear" keep the fast rotations as they are."""

    factor: Positive
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_context: Count | None = None
    kind: Literal["llama3", "linear", "yarn"] = "llama3"
    beta_fast: Positive | None = None  # turns in the original context, above which none is slowed
    beta_slow: Positive | None = None  # and below which all are, by the whole factor
    attention_factor: Positive | None = None  # multiplies the queries and the keys
    truncate: bool | None = None  # whether those two bounds are rounded to whole features

    def __post_init__(self) -> None:
        needed, allowed = SCALINGS[self.kind]
        for key, value in asdict(self).items():
            if value is None and key in needed:
                raise UsageError(f"RoPE scaling of kind {self.kind} needs {key}. Give it a value.")
            if value is not None and key not in ("factor", "kind", *needed, *allowed):
                raise UsageError(f"RoPE scaling of kind {self.kind} has no {key}. Drop it.")
        if self.kind == "llama3" and (self.high_freq_factor or 0) <= (self.low_freq_factor or 0):
            raise UsageError(
                f"RoPE's high_freq_factor={self.high_freq_factor} must be above its "
                f"low_freq_factor={self.low_freq_factor}. Llama 3 has 4 and 1."
            )

    @property
    def gain(self) -> float:
        """What the rotated queries and keys are multiplied by."""
        return self.attention_factor or (yarn_gain(self.factor) if self.kind == "yarn" else 1.0)


class Rope(NamedTuple):
    """One layer's RoPE."""

    theta: float
    scaling: RopeScaling | None = None


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """The default `attention_factor` of YaRN (Peng et al., 2023)."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))
