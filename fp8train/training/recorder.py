"""Sends a run's figures to the console, the metrics file and TensorBoard."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import jax

from fp8train.config.schema import Config
from fp8train.parallel.cluster.group import current_group
from fp8train.precision.scales import Observations
from fp8train.runs.checkpoint.manifest import Progress
from fp8train.runs.state import Arrays
from fp8train.tracking.console import StepDisplay
from fp8train.tracking.profiling import Profiler
from fp8train.tracking.statistics import diagnostics, scale_statistics
from fp8train.tracking.trackers.jsonl import MetricsFile, Row
from fp8train.tracking.trackers.tensorboard import Board
from fp8train.training.abstract import model_flops
from fp8train.training.step import Metrics, Window

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Nowhere:
    """Stands in for an output that another process writes."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None


def _output(kind: Callable[..., T], *arguments: Any, **options: Any) -> T:
    return kind(*arguments, **options) if current_group().leads else cast(T, _Nowhere())


class Recorder:
    """Every process makes the same calls, and process 0 alone writes."""

    def __init__(self, run: Path, config: Config, start: Progress) -> None:
        assert config.steps
        self._tokens_per_step = config.batch_size * config.seq_len
        self._seconds_at_peak = _seconds_at_peak(config)
        self._metrics = _output(MetricsFile, run / "metrics.jsonl", resume_after=start.step)
        self._board = _output(Board, run / "tensorboard", resume_after=start.step)
        unit = "images" if config.classifies else "tokens"
        self._display = _output(StepDisplay, start.step, config.steps, self._tokens_per_step, unit)
        self._profiler = _output(
            Profiler, run / "tensorboard", start.step, config.steps if config.profile else 0
        )
        self._logged = self._seen = start.step
        self._clock = time.perf_counter()  # when step `_logged` ended, pauses aside
        self._step_seconds = 0.0

    def starting(self, step: int) -> None:
        with self.paused():
            self._profiler.before(step)

    def completed(self, step: int, metrics: Metrics) -> None:
        """Note that `step` is done, with its metrics on the host."""
        self._seen = step
        self._step_seconds = (time.perf_counter() - self._clock) / (step - self._logged)
        self._display.advance(step, float(metrics.loss), self._step_seconds)
        with self.paused():
            self._profiler.completed(step)
        if metrics.skipped_in_a_row:
            log.warning(
                f"step {step}: the loss or its gradient is not finite, so no weight changed "
                f"({metrics.skipped} skipped so far)."
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent inside is no step's."""
        began = time.perf_counter()
        yield
        self._clock += time.perf_counter() - began

    def log(
        self, metrics: Metrics, validation: dict[str, float], window: Window, scales: Arrays
    ) -> None:
        """Log the step last completed. Call it while paused."""
        row = {
            "step": self._seen,
            "loss": float(metrics.loss),
            "grad_norm": float(metrics.grad_norm),
            "lr": float(metrics.lr),
            "step_seconds": self._step_seconds,
            "tokens_per_second": self._tokens_per_step / self._step_seconds,
            "skipped_steps": int(metrics.skipped),
            **validation,
        }
        if self._seconds_at_peak:
            row["peak_share"] = self._seconds_at_peak / self._step_seconds
        self._metrics.append(row)
        self._board.write(row, scale_statistics(window, scales))
        self._display.log(row)
        self._clock += self._step_seconds * (self._seen - self._logged)
        self._logged = self._seen

    def diagnosed(self, step: int, found: Observations) -> None:
        self._board.write_diagnostics(step, diagnostics(found))

    def totals(self) -> dict[str, Any]:
        """The summary's figures, over the whole run."""
        seconds = []
        latest: Row = {}
        for row in self._metrics.rows():
            seconds.append(row["step_seconds"])
            latest |= row
        return {
            "val_loss": latest.get("val_loss"),
            "val_accuracy": latest.get("val_accuracy"),
            "median_step_seconds": statistics.median(seconds) if seconds else None,
        }

    def close(self) -> None:
        self._profiler.close()
        self._display.close()
        self._board.close()


def _seconds_at_peak(config: Config) -> float | None:
    """Of a step at the devices' dense bf16 peak, if they are the card that `hardware` describes."""
    count = math.prod(config.mesh_shape or [jax.device_count()])
    device = jax.devices()[0]
    peak = config.hardware.peak_of(device.device_kind, count)
    if peak is None and device.platform == "gpu":
        log.warning(
            f"hardware gives no peak for {device.device_kind}, so no share of it is logged. "
            "Set hardware to this card."
        )
    return peak and model_flops(config) / peak
