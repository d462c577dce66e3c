"""Names the quantized tensors, in the same way in all that a run writes."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fp8train.config.keywords import as_overrides

TensorStats = Mapping[str, Mapping[str, np.ndarray]]
"""Each statistic by layer, for each kind of tensor, such as "mlp.down/input"."""

Rule = dict[str, Any]
"""An entry of `precision.per_layer`."""

CAUSES = ("overflow", "underflow", "not finite")


class Tensor(NamedTuple):
    """Identifies one quantized tensor by its matmul's site, its role there, and its layer."""

    site: str
    role: str
    layer: int
    expert: int | None = None

    def __str__(self) -> str:
        """Return the name that follows the statistic in TensorBoard's tags."""
        if self.site == "dense":  # A classifier's layers are not stacked.
            return f"dense.{self.layer}/{self.role}/layer_00"
        expert = "" if self.expert is None else f"/expert_{self.expert:03d}"
        return f"{self.site}/{self.role}/layer_{self.layer:02d}{expert}"

    @classmethod
    def parse(cls, name: str) -> "Tensor | None":
        number = "([0-9]{1,6})"
        pattern = rf"([\w.]+?)(?:\.{number})?/(\w+)/layer_{number}(?:/expert_{number})?"
        if not (match := re.fullmatch(pattern, name)):
            return None
        return cls(
            match[1], match[3], int(match[2] or match[4]), int(match[5]) if match[5] else None
        )


class Suspect(NamedTuple):
    """A tensor that overflows, underflows or is not finite, and the step at which that began."""

    tensor: Tensor
    cause: str  # one of `CAUSES`
    share: float  # of its elements
    since: int

    def __str__(self) -> str:
        if self.cause == "not finite":
            return f"{self.tensor} is not finite at step {self.since}"
        return (
            f"{self.tensor} {self.cause}s in {self.share:.1%} of its values from step {self.since}"
        )

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"tensor": str(self.tensor)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Suspect":
        if not (tensor := Tensor.parse(fields["tensor"])) or fields["cause"] not in CAUSES:
            raise ValueError(f"it names no tensor and cause: {fields}")
        return cls(tensor, fields["cause"], float(fields["share"]), int(fields["since"]))


def listed(suspects: Sequence[Suspect], most: int = 3) -> str:
    rest = len(suspects) - most
    return "; ".join([*map(str, suspects[:most]), *[f"and {rest} more like them"] * (rest > 0)])


def widening(tensors: Iterable[Tensor], dtype: str) -> list[Rule]:
    """Return the rules that take these tensors' sites out of FP8; with no tensor, all sites."""
    layers: dict[str, set[int]] = {}
    for tensor in tensors:
        layers.setdefault(tensor.site, set()).add(tensor.layer)
    precision = "fp32" if dtype == "float32" else "bf16"
    sites: dict[tuple[int, ...], list[str]] = {}
    for site, own in sorted(layers.items()):
        sites.setdefault(tuple(sorted(own)), []).append(site)
    rules: list[Rule] = [
        {"layers": list(own), "sites": names if names[1:] else names[0]}
        for own, names in sites.items()
    ]
    return [rule | {"precision": precision} for rule in rules or [{}]]


def as_override(rules: Iterable[Mapping[str, object]]) -> str:
    """Format rules as a `precision.per_layer` override, quoted for a shell.

    >>> as_override(widening([Tensor("mlp.down", "input", 2)], "bfloat16"))
    "'precision.per_layer=[{layers:[2],sites:mlp.down,precision:bf16}]'"
    """
    return shlex.quote(as_overrides([], {"precision.per_layer": list(rules)})[0])
