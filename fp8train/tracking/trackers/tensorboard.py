"""TensorBoard: the run's curves, and the statistics of each quantized tensor."""

import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary

from fp8train.numerics.diagnosis import EXPONENTS
from fp8train.tracking.tensors import TensorStats
from fp8train.tracking.trackers.jsonl import Row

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
        scalars |= _by_layer(tensors) | {"_overview/loss": row["loss"]} | _over_layers(tensors)
        if tensors and not self._has_layout:
            self._writer.add_custom_scalars(_layout(tensors))
            self._has_layout = True
        self._add(row["step"], scalars, [])

    def write_diagnostics(self, step: int, tensors: TensorStats) -> None:
        figures = {
            kind: {name: stats[name] for name in ("error", "outrun")}
            for kind, stats in tensors.items()
        }
        histograms = [
            Summary.Value(tag=_tag("exponents", kind, layer), histo=_histogram(counts))
            for kind, stats in tensors.items()
            for layer, counts in enumerate(stats["exponents"])
            if counts.any()
        ]
        self._add(step, _by_layer(figures) | _over_layers(figures), histograms)

    def _add(self, step: int, scalars: Mapping[str, float], others: list[Any]) -> None:
        # One event for all: a call for each of 80 layers' 3,840 scalars would hold up the step.
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        event = Event(summary=Summary(value=values + others))
        self._writer._get_file_writer().add_event(event, step)

    def close(self) -> None:
        self._writer.close()


def _tag(statistic: str, kind: str, layer: int) -> str:
    return f"{statistic}/{kind}/layer_{layer:02d}"


def _by_layer(tensors: TensorStats) -> dict[str, float]:
    return {
        _tag(statistic, kind, layer): value
        for kind, stats in tensors.items()
        for statistic, by_layer in stats.items()
        for layer, value in enumerate(by_layer.tolist())
        if not math.isnan(value)
    }


def _histogram(counts: np.ndarray) -> Any:
    used = np.flatnonzero(counts)
    counts, edges = (x[used[0] : used[-1] + 1].astype(float) for x in (counts, EXPONENTS))
    return HistogramProto(
        min=edges[0] - 1,
        max=edges[-1],
        num=counts.sum(),
        sum=counts @ (edges - 0.5),
        sum_squares=counts @ (edges - 0.5) ** 2,
        bucket_limit=edges,
        bucket=counts,
    )


def _over_layers(tensors: TensorStats) -> dict[str, float]:
    """What stays readable at any depth. The underscore puts the overview at the top of the page."""
    scalars: dict[str, float] = {}
    for kind, stats in tensors.items():
        for statistic, by_layer in stats.items():
            ordered = np.sort(by_layer[~np.isnan(by_layer)])
            spread = ordered[[round((len(ordered) - 1) / 2), 0, -1]]
            scalars |= zip(_band(statistic, kind), spread, strict=True)
        for statistic in stats.keys() & {"overflow", "underflow"}:
            worst = f"_overview/worst_{statistic}"
            scalars[worst] = max(scalars.get(worst, 0.0), np.nanmax(stats[statistic]))
            scalars[f"over_layers/{statistic}/{kind}/worst_layer"] = float(
                np.nanargmax(stats[statistic])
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
