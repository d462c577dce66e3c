"""TensorBoard: the run's curves, and four statistics of each quantized tensor."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from fp8train.telemetry.metrics import Row

TensorStats = Mapping[str, Mapping[str, np.ndarray]]
"""For each kind of tensor, such as "mlp.down/input": each statistic, by layer."""

STATISTICS = ("scale", "amax", "overflow", "underflow")
_TAGS = {
    "loss": "train/loss",
    "train_accuracy": "train/accuracy",
    "grad_norm": "train/grad_norm",
    "lr": "train/lr",
    "tokens_per_second": "train/tokens_per_second",
    "peak_share": "train/peak_share",
    "step_seconds": "train/step_seconds",
    "skipped_steps": "train/skipped_steps",
}


class Board:
    def __init__(self, folder: Path, *, resume_after: int) -> None:
        # `purge_step` hides what an earlier process logged after its last checkpoint. The
        # suffix keeps a restart within the same second from overwriting that process's file.
        self._writer = SummaryWriter(
            str(folder),
            purge_step=resume_after + 1,
            flush_secs=5,
            filename_suffix=f".{time.time_ns()}",
        )
        self._has_layout = False

    def write(self, row: Row, tensors: TensorStats) -> None:
        scalars = {tag: row[key] for key, tag in _TAGS.items() if key in row}
        scalars |= {f"eval/{key[4:]}": row[key] for key in row if key.startswith("val_")}
        for kind, stats in tensors.items():
            for statistic, by_layer in stats.items():
                for layer, value in enumerate(by_layer):
                    scalars[f"{statistic}/{kind}/layer_{layer:02d}"] = value
        scalars |= {"_overview/loss": row["loss"]} | _over_layers(tensors)
        if tensors and not self._has_layout:
            self._writer.add_custom_scalars(_layout(tensors))
            self._has_layout = True
        # One event for all: a call for each of 80 layers' 3,840 scalars would hold up the step.
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        event = Event(summary=Summary(value=values))
        self._writer._get_file_writer().add_event(event, row["step"])

    def close(self) -> None:
        self._writer.close()


def _over_layers(tensors: TensorStats) -> dict[str, float]:
    """What stays readable at any depth. The underscore puts the overview at the top of the page."""
    scalars: dict[str, float] = {}
    for kind, stats in tensors.items():
        for statistic, by_layer in stats.items():
            spread = np.percentile(by_layer, [50, 0, 100], method="nearest")
            scalars |= zip(_band(statistic, kind), spread, strict=True)
        for statistic in ("overflow", "underflow"):
            worst = f"_overview/worst_{statistic}"
            scalars[worst] = max(scalars.get(worst, 0.0), stats[statistic].max())
            scalars[f"over_layers/{statistic}/{kind}/worst_layer"] = float(
                stats[statistic].argmax()
            )
    return scalars


def _band(statistic: str, kind: str) -> list[str]:
    return [f"over_layers/{statistic}/{kind}/{part}" for part in ("median", "min", "max")]


def _layout(kinds: Iterable[str]) -> dict[str, dict[str, list[object]]]:
    """The Custom Scalars tab: a chart for each statistic and kind, with the layers as a band."""
    overview: dict[str, list[object]] = {
        "loss": ["Multiline", ["train/loss", "eval/loss$"]],
        "worst overflow share": ["Multiline", ["_overview/worst_overflow"]],
        "worst underflow share": ["Multiline", ["_overview/worst_underflow"]],
    }
    return {"overview": overview} | {
        statistic: {kind: ["Margin", _band(statistic, kind)] for kind in kinds}
        for statistic in STATISTICS
    }
