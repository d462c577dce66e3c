"""How the quantized tensors are named in all that a run writes."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

TensorStats = Mapping[str, Mapping[str, np.ndarray]]
"""For each kind of tensor, such as "mlp.down/input": each statistic, by layer."""


class Tensor(NamedTuple):
    site: str
    role: str
    layer: int

    def __str__(self) -> str:
        """As in TensorBoard's tags, after the statistic."""
        if self.site == "dense":  # A classifier's layers are not stacked.
            return f"dense.{self.layer}/{self.role}/layer_00"
        return f"{self.site}/{self.role}/layer_{self.layer:02d}"

    @classmethod
    def parse(cls, name: str) -> "Tensor | None":
        match = re.fullmatch(r"([\w.]+?)(?:\.([0-9]{1,6}))?/(\w+)/layer_([0-9]{1,6})", name)
        return cls(match[1], match[3], int(match[2] or match[4])) if match else None


def widening(tensors: Iterable[Tensor], dtype: str) -> list[dict[str, object]]:
    """The rules of `precision.per_layer` that take these tensors' sites out of FP8."""
    layers: dict[str, set[int]] = {}
    for tensor in tensors:
        layers.setdefault(tensor.site, set()).add(tensor.layer)
    precision = "fp32" if dtype == "float32" else "bf16"
    return [
        {"layers": sorted(own), "sites": s, "precision": precision} for s, own in layers.items()
    ]


def as_override(rules: Iterable[Mapping[str, object]]) -> str:
    """Rules as one quoted argument for a shell.

    >>> as_override(widening([Tensor("mlp.down", "input", 2)], "bfloat16"))
    "'precision.per_layer=[{layers:[2],sites:mlp.down,precision:bf16}]'"
    """
    return f"'precision.per_layer={_flow(list(rules))}'"


def _flow(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_flow, value))}]"
    return "null" if value is None else str(value)
