"""TensorBoard: the run's curves, and the statistics of each quantized tensor."""

import textwrap
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary

from fp8train.numerics.diagnosis import EXPONENTS
from fp8train.tracking import tags
from fp8train.tracking.tensors import TensorStats
from fp8train.tracking.tracker import Record, RunInfo, Tracker, register_tracker

STATISTICS = ("scale", "amax", "overflow", "underflow")


class Board(Tracker):
    """Writes TensorBoard's event files in the run folder."""

    def __init__(self, run: RunInfo) -> None:
        super().__init__(run)
        self._writers: dict[str, SummaryWriter] = {}
        self._writer, self._has_layout = self._open("tensorboard"), False

    def log(self, record: Record) -> None:
        if record.tensors and not self._has_layout:
            self._writer.add_custom_scalars(_layout(record.tensors))
            self._has_layout = True
        self._add(record.step, record.scalars(), [])

    def log_sample(self, step: int, prompt: str, text: str) -> None:
        # Indented, it is a block of code, and none of it is taken for Markdown.
        block = textwrap.indent(f"{prompt}\n\n{text}", " " * 4)
        self._open("tensorboard/samples").add_text("sample", block, step)

    def log_answers(self, step: int, answers: list[dict[str, Any]]) -> None:
        each = ("{prompt}\n[reward {reward}]\n{text}".format_map(x) for x in answers)
        block = textwrap.indent("\n\n".join(each), " " * 4)
        self._open("tensorboard/samples").add_text("answers", block, step)

    def log_diagnostics(self, step: int, tensors: TensorStats) -> None:
        figures = {
            kind: {name: stats[name] for name in ("error", "outrun")}
            for kind, stats in tensors.items()
        }
        histograms = [
            Summary.Value(tag=tags.layer_tag("exponents", kind, layer), histo=_histogram(counts))
            for kind, stats in tensors.items()
            for layer, counts in enumerate(stats["exponents"])
            if counts.any()
        ]
        self._add(step, tags.of_tensors(figures), histograms)

    def _add(self, step: int, scalars: Mapping[str, float], others: list[Any]) -> None:
        # One event for all: a call for each of 80 layers' 3,840 scalars would hold up the step.
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        event = Event(summary=Summary(value=values + others))
        self._writer._get_file_writer().add_event(event, step)

    def _open(self, folder: str) -> SummaryWriter:
        if folder not in self._writers:
            # `purge_step` hides what an earlier process logged after its last checkpoint. The
            # suffix keeps a restart within the same second from overwriting that process's file.
            self._writers[folder] = SummaryWriter(
                str(self.run.folder / folder),
                purge_step=self.run.resume_after + 1,
                flush_secs=5,
                filename_suffix=f".{time.time_ns()}",
            )
        return self._writers[folder]

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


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


def _layout(kinds: Iterable[str]) -> dict[str, dict[str, list[object]]]:
    """Lay out the Custom Scalars tab: a band of the layers for each statistic and kind."""
    overview: dict[str, list[object]] = {
        "loss": ["Multiline", ["train/loss", "eval/loss$"]],
        "worst overflow share": ["Multiline", ["_overview/worst_overflow"]],
        "worst underflow share": ["Multiline", ["_overview/worst_underflow"]],
    }
    return {"overview": overview} | {
        statistic: {kind: ["Margin", tags.band(statistic, kind)] for kind in kinds}
        for statistic in STATISTICS
    }


register_tracker("tensorboard", Board)
