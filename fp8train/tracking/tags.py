"""The tags under which a run's numbers appear in TensorBoard, and in any other tracker."""

import math
from collections.abc import Mapping

import numpy as np

from fp8train.tracking.tensors import TensorStats


def of_metrics(row: Mapping[str, float]) -> dict[str, float]:
    """Return a row of metrics.jsonl under its tags.

    >>> of_metrics({"step": 3, "loss": 2.0, "val_loss": 2.5})
    {'train/loss': 2.0, 'eval/loss': 2.5, '_overview/loss': 2.0}
    """

    tagged = {}
    for key, x in row.items():
        if key.startswith("val_"):
            tagged[f"eval/{key.removeprefix('val_')}"] = x
        elif key != "step":
            tagged[f"train/{key.removeprefix('train_')}"] = x
    return tagged | {"_overview/loss": row["loss"]}


LOAD = "expert_load"
WORST_EXPERT = {"overflow": "overflow_expert", "underflow": "underflow_expert"}
"""For each share, the statistic that names the expert which has it: the layer's worst."""


def of_loads(loads: np.ndarray | None) -> dict[str, float]:
    """Tag each expert's load, which is 1 for an even share. A dense layer's are NaN.

    >>> of_loads(np.array([[1.5, 0.5]]))
    {'expert_load/layer_00/expert_000': 1.5, 'expert_load/layer_00/expert_001': 0.5}
    """
    return {
        f"{LOAD}/layer_{layer:02d}/expert_{expert:03d}": load
        for layer, own in enumerate([] if loads is None else loads.tolist())
        for expert, load in enumerate(own)
        if not math.isnan(load)
    }


def of_tensors(tensors: TensorStats) -> dict[str, float]:
    """Tag the quantized tensors' statistics: each layer's, and their spread over the layers."""
    each = {
        layer_tag(statistic, kind, layer): value
        for kind, stats in tensors.items()
        for statistic, by_layer in stats.items()
        for layer, value in enumerate(by_layer.tolist())
        if not math.isnan(value)
    }
    return each | _over_layers(tensors)


def layer_tag(statistic: str, kind: str, layer: int) -> str:
    return f"{statistic}/{kind}/layer_{layer:02d}"


def band(statistic: str, kind: str) -> list[str]:
    return [f"over_layers/{statistic}/{kind}/{part}" for part in ("median", "min", "max")]


def _over_layers(tensors: TensorStats) -> dict[str, float]:
    """Summarize each statistic over the layers. An underscore sorts the overview to the top."""
    scalars: dict[str, float] = {}
    for kind, stats in tensors.items():
        for statistic, by_layer in stats.items():
            if statistic in WORST_EXPERT.values():
                continue
            ordered = np.sort(by_layer[~np.isnan(by_layer)])
            spread = ordered[[round((len(ordered) - 1) / 2), 0, -1]]
            scalars |= zip(band(statistic, kind), spread.tolist(), strict=True)
        for statistic in stats.keys() & {"overflow", "underflow"}:
            worst = f"_overview/worst_{statistic}"
            scalars[worst] = max(scalars.get(worst, 0.0), float(np.nanmax(stats[statistic])))
            scalars[f"over_layers/{statistic}/{kind}/worst_layer"] = float(
                np.nanargmax(stats[statistic])
            )
    return scalars
