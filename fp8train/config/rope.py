"""The settings of RoPE, the rotary position embedding."""

import math
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from fp8train.config.parse import Count, Positive
from fp8train.errors import UsageError

SCALINGS = {
    "llama3": (("low_freq_factor", "high_freq_factor", "original_context"), ()),
    "linear": ((), ()),
    "yarn": (
        ("original_context",),
        ("beta_fast", "beta_slow", "attention_factor", "truncate", "mscale", "mscale_all_dim"),
    ),
    "longrope": (("original_context", "short_factor", "long_factor"), ("attention_factor",)),
    "proportional": (("share",), ()),
}
"""Beside `factor`, the keys that each kind of scaling needs, and those that it may have."""


@dataclass(frozen=True)
class RopeScaling:
    """Stretches the context by `factor`. "llama3" and "yarn" leave the fast rotations alone."""

    factor: Positive
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_context: Count | None = None
    kind: Literal["llama3", "linear", "yarn", "longrope", "proportional"] = "llama3"
    beta_fast: Positive | None = None  # turns in the original context, above which none is slowed
    beta_slow: Positive | None = None  # and below which all are, by the whole factor
    attention_factor: Positive | None = None  # multiplies the queries and the keys
    truncate: bool | None = None  # whether those two bounds are rounded to whole features
    mscale: Positive | None = None  # with the next, DeepSeek's way to give `attention_factor`
    mscale_all_dim: Positive | None = None  # which also scales latent attention's scores
    short_factor: tuple[Positive, ...] | None = None  # slows each pair, within the original context
    long_factor: tuple[Positive, ...] | None = None  # and in all of a text that is longer
    share: Positive | None = None  # of the pairs, the fastest, that rotate at all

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
        if self.attention_factor:
            return self.attention_factor
        if self.kind == "longrope":
            return math.sqrt(1 + math.log(max(self.factor, 1), max(self.original_context or 0, 2)))
        if self.mscale and self.mscale_all_dim:
            return yarn_gain(self.factor, self.mscale) / yarn_gain(self.factor, self.mscale_all_dim)
        return yarn_gain(self.factor) if self.kind == "yarn" else 1.0


class Rope(NamedTuple):
    """One layer's RoPE."""

    theta: float
    scaling: RopeScaling | None = None
    dims: int | None = None  # how many of a head's first features rotate, if not all


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """The default `attention_factor` of YaRN (Peng et al., 2023)."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))
