"""Times a run's steps, and hands its figures to the trackers."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fp8train.errors import warn
from fp8train.files import read_steps
from fp8train.models.stored import Arrays
from fp8train.parallel.cluster.group import current_group
from fp8train.precision.scales import Observations
from fp8train.runs.journal import Journal
from fp8train.tracking.profiling import Profiler
from fp8train.tracking.statistics import diagnostics, scale_statistics
from fp8train.tracking.tracker import ALWAYS, TRACKERS, Record, RunInfo, Tracker
from fp8train.tracking.trackers.jsonl import METRICS
from fp8train.training.abstract import model_flops
from fp8train.training.step import Metrics, Program, Window


class Recorder:
    """Records the steps after `start`. All processes call it, and process 0 writes."""

    def __init__(self, run: Path, program: Program, start: int) -> None:
        config, leads = program.config, current_group().leads
        assert config.steps
        self._sites = program.skeleton.sites
        self._tokens_per_step = config.batch_size * config.seq_len
        self._seconds_at_peak = _seconds_at_peak(program)
        info = RunInfo(run, dataclasses.asdict(config), start, program.objective.unit)
        names = dict.fromkeys([*ALWAYS, *config.trackers])
        self._trackers = [TRACKERS.find(name, "trackers")(info) for name in names if leads]
        self._run, self._told = run, len(Journal(run).entries)  # of the guard's actions
        last = config.steps if config.profile and leads else 0
        self._profiler = Profiler(run / "tensorboard", start, last)
        self._logged = self._seen = start
        self._clock = time.perf_counter()  # when step `_logged` ended, pauses aside
        self._step_seconds = 0.0
        self._dropped = 0  # tokens past an expert's capacity, since step `_logged`

    def starting(self, step: int) -> None:
        with self.paused():
            self._profiler.before(step)

    def completed(self, step: int, metrics: Metrics) -> None:
        """Note that `step` is done, with its metrics on the host."""
        self._seen = step
        self._dropped += round(float(metrics.others.get("dropped_tokens", 0)))
        self._step_seconds = (time.perf_counter() - self._clock) / (step - self._logged)
        with self.paused():
            self._tell("advance", step, float(metrics.loss), self._step_seconds)
            self._profiler.completed(step)
        if metrics.skipped_in_a_row:
            warn(
                f"step {step}: the loss or its gradient is not finite, so no weight changed "
                f"({metrics.skipped} skipped so far)."
            )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock: time spent inside is no step's."""
        began = time.perf_counter()
        yield
        self._clock += time.perf_counter() - began

    def log(
        self, metrics: Metrics, figures: dict[str, float], window: Window, scales: Arrays
    ) -> None:
        """Log the step last completed. Call it while paused. `figures` are further numbers."""
        row = {
            "step": self._seen,
            "loss": float(metrics.loss),
            "grad_norm": float(metrics.grad_norm),
            "lr": float(metrics.lr),
            "step_seconds": self._step_seconds,
            "tokens_per_second": self._tokens_per_step / self._step_seconds,
            "skipped_steps": int(metrics.skipped),
            **{name: float(x) for name, x in metrics.others.items()},
            **figures,
        }
        if self._seconds_at_peak:
            row["peak_share"] = self._seconds_at_peak / self._step_seconds
        if "dropped_tokens" in row:
            row["dropped_tokens"], self._dropped = self._dropped, 0
        loads = None
        if metrics.loads is not None:
            layers = list(self._sites["layers.mlp.experts.down"].layers)
            loads = np.full((layers[-1] + 1, metrics.loads.shape[1]), np.nan, np.float32)
            loads[layers] = metrics.loads
        self._tell(
            "log", Record(self._seen, row, scale_statistics(window, scales, self._sites), loads)
        )
        self._tell_of_the_guard()
        self._clock += self._step_seconds * (self._seen - self._logged)
        self._logged = self._seen

    def diagnosed(self, step: int, found: Observations) -> None:
        self._tell("log_diagnostics", step, diagnostics(found, self._sites))

    def sampled(self, prompt: str, text: str) -> None:
        self._tell("log_sample", self._seen, prompt, text)

    def answered(self, answers: list[dict[str, Any]]) -> None:
        self._tell("log_answers", self._seen, answers)

    def close(self) -> None:
        """Close the trackers that every run has. The others stay open for the guard's verdict."""
        self._profiler.close()
        own, self._trackers = self._trackers[: len(ALWAYS)], self._trackers[len(ALWAYS) :]
        _close(own)

    def finish(self) -> None:
        """Close the rest, once the guard has acted."""
        try:
            self._tell_of_the_guard()
        finally:
            _close(self._trackers)

    def _tell_of_the_guard(self) -> None:
        for entry in Journal(self._run).entries[self._told :] if self._trackers else ():
            self._tell("log_guard", entry.as_json())
            self._told += 1

    def _tell(self, event: str, *arguments: Any) -> None:
        for tracker in self._trackers:
            getattr(tracker, event)(*arguments)


def _close(trackers: list[Tracker]) -> None:
    with contextlib.ExitStack() as closing:  # One that fails leaves none of the others open.
        for tracker in trackers:
            closing.callback(tracker.close)


def totals(run: Path) -> dict[str, Any]:
    """Compute the summary's figures from all that the run has logged."""
    seconds, latest = [], dict[str, Any]()
    for row in read_steps(run / METRICS):
        seconds.append(row["step_seconds"])
        latest |= row
    scores = {key: latest.get(key) for key in ("val_loss", "val_accuracy")}
    scores |= {key: latest[key] for key in ("val_reward", "val_reward_accuracy") if key in latest}
    return scores | {"median_step_seconds": statistics.median(seconds) if seconds else None}


def _seconds_at_peak(program: Program) -> float | None:
    """Return a step's time at the bf16 peak, if the devices are the card that `hardware` names."""
    device = program.device
    peak = program.config.hardware.peak_of(device.device_kind, program.layout.mesh.size)
    if peak is None and device.platform == "gpu":
        warn(
            f"hardware gives no peak for {device.device_kind}, so no share of it is logged. "
            "Set hardware to this card."
        )
    return peak and model_flops(program.config) / peak
